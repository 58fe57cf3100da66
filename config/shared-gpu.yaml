# yaml-language-server: $schema=plan.schema.json
#
# One GPU for a guard model, an embedder and an LLM, which serves both a chat and background summaries.
version: 1

upstreams:
  guard:    {kind: triton, urls: ["${GUARD_URL:-http://triton:8000}"], pool: gpu0, forward: [priority, timeout]}
  embedder: {kind: openai, urls: ["${EMBEDDER_URL:-http://embedder:8000}"], pool: gpu0}
  # vLLM acts on the priority only with --scheduling-policy priority.
  llm:      {kind: openai, urls: ["${LLM_URL:-http://vllm:8000}"], pool: gpu0, forward: [priority]}

pools:
  gpu0:
    max_concurrency: 24
    reserve: 2    # however many answers are being written, the guard finds a slot
    preempt: true # a chat that would miss its time ends a summary early

pipelines:
  chat:
    budget_ms: 3000
    borrow: true
    stages:
      - {name: embed, upstream: embedder, budget_ms: 100, priority: high, batch: {window_ms: 3, max_size: 32}}
      - {name: answer, upstream: llm, budget_ms: 2400, min_ms: 600, finish: {}}
      - {name: guard, upstream: guard, budget_ms: 150, priority: high}

  summaries:
    budget_ms: 60s
    stages:
      - name: write
        upstream: llm
        budget_ms: 60s
        finish: {}
        priority: low     # shed first, and preempted
        tokens: {min: 64} # but not before it has said something
