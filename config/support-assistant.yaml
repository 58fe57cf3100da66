# yaml-language-server: $schema=plan.schema.json
#
# A support assistant that looks up the customer's orders while it searches the help articles.
version: 1

upstreams:
  small-llm: {kind: openai, urls: ["${SMALL_LLM_URL:-http://vllm-small:8000}"]}
  llm:       {kind: openai, urls: ["${LLM_URL:-http://vllm:8000}"]}
  vectors:   {kind: qdrant, urls: ["${QDRANT_URL:-http://qdrant:6333}"]}
  reranker:  {kind: openai, urls: ["${RERANKER_URL:-http://reranker:8000}"]}
  orders:    {kind: http,   urls: ["${ORDERS_URL:-http://orders:8080}"]}

pipelines:
  support:
    budget_ms: 4000
    borrow: true
    stages:
      # A program reads this output, and half a search query is a wrong one: it comes whole or not at all.
      - name: rewrite
        upstream: small-llm
        budget_ms: 400
        max_ms: 500
        partial: false
        cache: {ttl_s: 10min} # customers ask the same things
        fallback: [skip] # an empty completion: the application searches for the customer's own words

      - name: retrieval
        upstream: vectors
        budget_ms: 200
        hedge: {}
        fallback: [cache, skip]

      - name: rerank
        upstream: reranker
        budget_ms: 200
        optional: true # skipping keeps the order that retrieval gave

      # The tool call waits only for the rewrite, so it runs beside retrieval and rerank.
      - name: orders
        upstream: orders
        after: [rewrite]
        budget_ms: 350
        owner: commerce
        idempotent: ["/orders/search"] # a read, although it is a POST
        retry: {}
        fallback:
          - static: {json: {orders: [], available: false}}

      - name: answer
        upstream: llm
        after: [rerank, orders]
        budget_ms: 2700
        min_ms: 900
        finish: {}
        tokens: {min: 24} # a shorter answer helps nobody, so never cap below this
        fallback:
          - {upstream: small-llm, model: small} # at once, if 24 tokens of the large model would not fit
          - static: {text: "Sorry, I could not answer in time. Please ask again."}
