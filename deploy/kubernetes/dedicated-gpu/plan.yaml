# yaml-language-server: $schema=../../../config/plan.schema.json
version: 1

upstreams:
  classifiers: {kind: triton, urls: ["http://triton:8000"], max_concurrency: auto, forward: [priority, timeout]}
  llm:
    kind: openai
    urls: ["http://vllm:8000"]
    max_concurrency: 16 # for each gateway: two of them fill vLLM's --max-num-seqs
    forward: [priority]

pipelines:
  chat:
    budget_ms: 3000
    targets: {p50_ms: 1500, p99_ms: 3000}
    stages:
      - name: intent
        upstream: classifiers
        budget_ms: 80
        max_ms: 160 # the model's default_timeout_microseconds
        priority: high
        owner: routing
        fallback:
          - static:
              json:
                model_name: intent
                outputs: [{name: LABEL, datatype: BYTES, shape: [1, 1], data: [general]}]

      - name: generation
        upstream: llm
        budget_ms: 2400
        min_ms: 600
        max_ms: 2750
        finish: {}
        owner: llm-platform
        fallback: [{static: {text: "Sorry, that took too long. Please try again."}}]

      - name: safety
        upstream: classifiers
        budget_ms: 120
        max_ms: 240 # the model's default_timeout_microseconds
        priority: high
        owner: trust
        retry: {}
