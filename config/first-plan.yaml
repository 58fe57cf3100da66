# yaml-language-server: $schema=plan.schema.json
#
# A first plan: measure before choosing any stage budget. Observe mode changes and cuts nothing.
# Read each stage's elapsed_ms in the waterfall log, give it a budget_ms, see what the log says
# `would` have happened, and then remove the `mode` line.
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
      - {name: generation, upstream: llm}
