# yaml-language-server: $schema=../../config/plan.schema.json
#
# The plan for app.py. The default URLs are those of `gateway mock`.
version: 1

upstreams:
  qdrant: {kind: qdrant, urls: ["${RETRIEVAL_URL:-http://127.0.0.1:8712}"]}
  llm:    {kind: openai, urls: ["${GENERATION_URL:-http://127.0.0.1:8713}"]}
  triton: {kind: triton, urls: ["${SAFETY_URL:-http://127.0.0.1:8714}"]}

pipelines:
  rag:
    budget_ms: ${BUDGET_MS:-3000}
    borrow: true
    stages:
      - {name: retrieval, upstream: qdrant, budget_ms: 300, fallback: [skip]}
      - name: generation
        upstream: llm
        budget_ms: 1800
        min_ms: 600
        finish: {}
        fallback: [{static: {text: "Sorry, that took too long."}}]
      - {name: safety, upstream: triton, budget_ms: 800}
