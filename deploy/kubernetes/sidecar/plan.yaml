# yaml-language-server: $schema=../../../config/plan.schema.json
#
# Replace this with your own plan.
version: 1

upstreams:
  llm: {kind: openai, urls: ["http://vllm:8000"]}

pipelines:
  chat:
    budget_ms: 3000
    stages:
      - name: generation
        upstream: llm
        budget_ms: 2800
        finish: {}
        fallback: [{static: {text: "Sorry, that took too long. Please try again."}}]
