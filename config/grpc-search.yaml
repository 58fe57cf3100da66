# yaml-language-server: $schema=plan.schema.json
#
# Search by voice in 2,000 ms, over three protocols. It needs the extra `grpc`: pip install '.[grpc]'.
version: 1

upstreams:
  speech: {kind: openai, urls: ["${STT_URL:-http://whisper:8000}"]}
  triton: {kind: triton, urls: ["${TRITON_URL:-http://triton:8000}"]} # and gRPC on the same host, on 8001
  qdrant: {kind: qdrant, urls: ["${QDRANT_URL:-http://qdrant:6333}"]} # on 6334
  milvus: {kind: grpc,   urls: ["${MILVUS_URL:-http://milvus:19530}"]}
  llm:    {kind: openai, urls: ["${LLM_URL:-http://vllm:8000}"]}

pipelines:
  # A session has many turns, so it is no part of any one search.
  listen:
    budget_ms: 300
    stages:
      # websockets.connect("ws://gateway:8700/listen/transcribe/v1/realtime")
      - name: transcribe
        upstream: speech
        budget_ms: 300 # for the handshake
        until: first_token
        idle_ms: 1min
        stream_ms: 1h

  search:
    budget_ms: 2000
    borrow: true
    stages:
      # tritonclient.grpc.InferenceServerClient("gateway:8720")
      - name: intent
        upstream: triton
        budget_ms: 80
        grpc_port: 8720
        hedge: {}
        fallback:
          - static:
              json: {outputs: [{name: LABEL, datatype: BYTES, shape: [1, 1], data: [unknown]}]}

      # QdrantClient(url="http://gateway:8700/search/documents", prefer_grpc=True, grpc_port=8721)
      - {name: documents, upstream: qdrant, budget_ms: 150, grpc_port: 8721, hedge: {}, fallback: [cache, skip]}

      # MilvusClient("http://gateway:8722")
      - name: products
        upstream: milvus
        budget_ms: 150
        after: [intent]
        grpc_port: 8722
        idempotent: [Search, HybridSearch, Query]
        retry: {}

      # OpenAI(base_url="http://gateway:8700/search/answer/v1")
      - name: answer
        upstream: llm
        budget_ms: 1500
        min_ms: 500
        after: [documents, products]
        finish: {}
