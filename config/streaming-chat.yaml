# yaml-language-server: $schema=plan.schema.json
#
# A streaming chat whose first text must show within 800 ms, already checked by a classifier. After that the answer may
# run on, and each sentence is checked while the next is written.
version: 1

upstreams:
  embedder:   {kind: openai, urls: ["${EMBEDDER_URL:-http://embedder:8000}"]}
  vectors:    {kind: qdrant, urls: ["${QDRANT_URL:-http://qdrant:6333}"]}
  classifier: {kind: triton, urls: ["${SAFETY_URL:-http://triton:8000}"]}
  llm:
    kind: openai
    urls: ["${LLM_URL:-http://vllm-a:8000}", "${SECOND_LLM_URL:-http://vllm-b:8000}"]
    # A cold replica's first answer takes seconds, so it gets this request before any user's.
    warm_up:
      - path: /v1/chat/completions
        json: {model: "${MODEL:-chat}", messages: [{role: user, content: Hello}], max_tokens: 8}
    keep_warm_s: 4min

pipelines:
  stream:
    budget_ms: 800
    borrow: true
    stages:
      - name: embed
        upstream: embedder
        budget_ms: 60

      - name: retrieval
        upstream: vectors
        budget_ms: 90
        fallback: [skip]

      - name: generation
        upstream: llm
        budget_ms: 500
        min_ms: 350
        finish: {}
        until: first_token # the allowance covers only this wait, and nothing is capped
        retry: {}          # on the other replica, as long as no token has been sent
        idle_ms: 2s        # a stream that stalls for this long is ended validly, with the text so far
        stream_ms: 60s     # and so is one that goes on for this long
        fallback:
          - static: {text: "Sorry, I am busy just now. Please try again."}
        guard:
          stage: safety
          path: /v2/models/safety/infer
          request: {inputs: [{name: TEXT, datatype: BYTES, shape: [1, 1], data: ["{text}"]}]}
          verdict: outputs.0.data.0
          above: 0.5
          input: true # the question is checked while the model reads it
          refusal: Sorry, I cannot help with that.

      # The guard calls this stage, so the application does not. With no verdict, no text is shown.
      - name: safety
        upstream: classifier
        budget_ms: 100
        batch: {}
        hedge: {}
        retry: {}
