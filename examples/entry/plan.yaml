# yaml-language-server: $schema=../../config/plan.schema.json
#
# The gateway stands in front of the application as well as behind it. The default URLs are those of `gateway mock`.
version: 1

upstreams:
  app:     {kind: http, urls: ["${APP_URL:-http://127.0.0.1:8000}"]}
  vectors: {kind: qdrant, urls: ["${RETRIEVAL_URL:-http://127.0.0.1:8712}"]}
  llm:     {kind: openai, urls: ["${GENERATION_URL:-http://127.0.0.1:8713}"]}

pipelines:
  chat:
    budget_ms: 3000
    entry: app # users call /chat/entry/ask
    borrow: true
    stages:
      - {name: retrieval, upstream: vectors, budget_ms: 200, fallback: [skip]}
      - name: generation
        upstream: llm
        budget_ms: 2500
        finish: {}
        fallback: [{static: {text: "Sorry, that took too long."}}]
