# yaml-language-server: $schema=plan.schema.json
#
# An agent that calls tools until it can answer. Send one X-Budget-Id with every call of a task:
# both stages may then be called any number of times, and all of it counts against one budget.
version: 1

upstreams:
  llm:   {kind: openai, urls: ["${LLM_URL:-http://vllm:8000}"]}
  tools: {kind: http,   urls: ["${TOOLS_URL:-http://tools:8080}"]}

pipelines:
  agent:
    budget_ms: 20s
    stages:
      # Listed first, so that a tool always leaves the model's budget for a last turn.
      - name: tool
        upstream: tools
        budget_ms: 2s
        max_ms: 4s
        fallback:
          # The model reads this as the tool's result and carries on.
          - static: {json: {error: "The tool did not answer in time."}}

      - name: model
        upstream: llm
        budget_ms: 5s
        min_ms: 2s
        max_ms: 8s
        finish: {}
        # With less than this left, tool_choice becomes "none" and the model answers from what it has.
        last_call_ms: 7s
        fallback:
          - static: {text: "Sorry, I could not finish this in time."}
