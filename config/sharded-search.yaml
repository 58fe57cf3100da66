# yaml-language-server: $schema=plan.schema.json
#
# Hybrid search over data that is too large for one server, inside 250 ms.
version: 1

upstreams:
  vectors:
    kind: qdrant
    shards: # separate servers, each with its own part of the collection
      - urls: ["http://qdrant-1a:6333", "http://qdrant-1b:6333"]
      - urls: ["http://qdrant-2a:6333", "http://qdrant-2b:6333"]
      - urls: ["http://qdrant-3a:6333", "http://qdrant-3b:6333"]
    min_shards: 2 # two thirds of the data, marked partial, beat none
    forward: [timeout]

  keywords:
    kind: http
    shards:
      - urls: ["http://keywords-1:8080"]
      - urls: ["http://keywords-2:8080"]
    merge: {list: hits, score: score, id: id, limit: top_k}

  reranker: {kind: openai, urls: ["http://reranker:8000"], max_concurrency: auto}

pipelines:
  search:
    budget_ms: 250
    stages:
      - {name: vectors, upstream: vectors, budget_ms: 130, hedge: {}} # only a shard that straggles gets a copy
      - {name: keywords, upstream: keywords, after: [], budget_ms: 130, idempotent: [/search], fallback: [skip]}
      - {name: rerank, upstream: reranker, after: [vectors, keywords], budget_ms: 100, optional: true}
