# yaml-language-server: $schema=plan.schema.json
#
# Product ranking inside 150 ms. A page with plainly ordered products beats a late one.
version: 1

upstreams:
  vectors:  {kind: qdrant, urls: ["${QDRANT_URL:-http://qdrant:6333}"]}
  features: {kind: http,   urls: ["${FEATURES_URL:-http://feature-store:6566}"]}
  reranker: {kind: openai, urls: ["${RERANKER_URL:-http://reranker:8000}"]}

pipelines:
  ranking:
    budget_ms: 150
    borrow: true
    stages:
      # With no candidates there is nothing to show, so if no earlier answer is stored, this stage fails.
      - name: candidates
        upstream: vectors
        budget_ms: 40
        hedge: {}
        cache: {ttl_s: 5, stale_s: 10min}
        fallback: [cache]

      # The shopper's features do not depend on the candidates, so the two are fetched side by side.
      - name: features
        upstream: features
        after: []
        budget_ms: 25
        idempotent: true # every call is a read, so connections can be reused
        fallback: [skip] # 204

      - name: rerank
        upstream: reranker
        after: [candidates, features]
        budget_ms: 75
        optional: true # skipping keeps the candidates' order

      - {name: render, budget_ms: 15, owner: storefront}
