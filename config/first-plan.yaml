# yaml-language-server: $schema=plan.schema.json
#
# A first plan: measure before choosing any stage budget. Observe mode changes and cuts nothing.
# `gateway init` writes one like it for your servers, and `gateway tune` adds the budgets from its log.
version: 1

upstreams:
  vectors: {kind: qdrant, urls: ["${RETRIEVAL_URL:-http://127.0.0.1:8712}"]}
  llm:     {kind: openai, urls: ["${GENERATION_URL:-http://127.0.0.1:8713}"]}

pipelines:
  chat:
    budget_ms: 3000 # what your users will wait in all
    mode: observe
    stages:
      - {name: retrieval, upstream: vectors}
      - {name: generation, upstream: llm, finish: {}} # `finish` acts once the stage is enforced
