# docker compose up                    the gateway on simulated servers, with traffic, Prometheus and Grafana
# docker compose --profile traces up   the same, and Jaeger
# docker compose --profile real up     the same, and a second gateway on vLLM, Triton and Qdrant (needs a GPU)
# STORE_URL=valkey://valkey:6379 docker compose --profile store up   the same, with Valkey and a gateway that shares it
#
# Nothing here asks for a password, so every port is published on loopback only.
name: latency-budget-gateway

x-service: &service
  restart: unless-stopped
  logging: {driver: json-file, options: {max-size: 20m, max-file: "2"}}

x-own-image: &own-image
  <<: *service
  build: .
  read_only: true
  cap_drop: [ALL]

x-gateway: &gateway
  <<: *own-image
  attach: false # its output is the waterfall log: docker compose logs -f gateway
  stop_grace_period: 40s

x-traces: &traces
  # Without the traces profile the gateway says so every ten minutes, and drops its spans. Empty turns them off.
  OTEL_EXPORTER_OTLP_ENDPOINT: ${TRACES_URL-http://jaeger:4318}

x-gpu: &gpu
  resources: {reservations: {devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]}}

services:
  gateway: &demo-gateway
    <<: *gateway
    command: [serve, /etc/gateway/agent-chat.yaml, --host, 0.0.0.0, --port, "8700", --admin-host, 0.0.0.0, --admin-port, "8701"]
    environment:
      <<: *traces
      STORE_URL: ${STORE_URL:-}
      INTENT_URL: http://mock:8711
      RETRIEVAL_URL: http://mock:8712
      GENERATION_URL: http://mock:8713
      SAFETY_URL: http://mock:8714
      EXTRACTION_URL: http://mock:8715
      SECOND_GENERATION_URL: http://mock:8716
      SMALL_GENERATION_URL: http://mock:8717
    volumes: ["./config:/etc/gateway:ro"] # an edited plan applies by itself
    ports: ["127.0.0.1:8700:8700", "127.0.0.1:8701:8701"]
    depends_on: {mock: {condition: service_healthy}}

  mock:
    <<: *own-image
    command: [mock, --host, 0.0.0.0, --port, "8711"]
    healthcheck:
      test: [CMD, python, -IS, -c, "import socket; socket.create_connection(('127.0.0.1', 8717))"]
      interval: 3s
      start_period: 30s

  traffic:
    <<: *own-image
    command: [traffic, "http://gateway:8700", --rate, "${RUNS_A_SECOND:-4}"]
    healthcheck: {disable: true}
    depends_on: {gateway: {condition: service_healthy}}

  prometheus:
    <<: *service
    image: prom/prometheus:v3.13.4
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
      - --enable-feature=exemplar-storage
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *service
    image: grafana/grafana:11.6.16
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/gateway-budgets.json
      GF_LOG_LEVEL: warn
      # It then needs nothing from the internet.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards/json:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]

  jaeger:
    <<: *service
    profiles: [traces]
    image: jaegertracing/jaeger:2.20.0
    mem_limit: 2g # it keeps its traces in memory
    ports: ["127.0.0.1:16686:16686"]

  valkey:
    <<: *service
    profiles: [store]
    image: valkey/valkey:9.1.0
    command: [valkey-server, --save, "", --protected-mode, "no", --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]

  second-gateway:
    <<: *demo-gateway
    profiles: [store]
    ports: ["127.0.0.1:8704:8700", "127.0.0.1:8705:8701"]

  # The real profile serves examples/rag: GATEWAY_ADDRESS=127.0.0.1:8702 python examples/rag/app.py
  rag-gateway:
    <<: *gateway
    profiles: [real]
    environment:
      <<: *traces
      RETRIEVAL_URL: http://qdrant:6333
      GENERATION_URL: http://vllm:8000
      SAFETY_URL: http://triton:8000
    volumes: ["./examples/rag:/etc/gateway:ro"]
    ports: ["127.0.0.1:8702:8700", "127.0.0.1:8703:8701"]
    depends_on: [vllm, triton, qdrant]

  vllm:
    <<: *service
    profiles: [real]
    image: vllm/vllm-openai:v0.32.0
    command:
      - ${LLM_MODEL:-Qwen/Qwen2.5-1.5B-Instruct}
      - --max-model-len=8192
      - --max-num-seqs=32
      - --max-num-batched-tokens=2048
      - --enable-chunked-prefill
      - --enable-prefix-caching
      - --gpu-memory-utilization=0.75 # the rest is left to Triton
    environment: [HF_TOKEN]
    shm_size: 2g
    volumes: ["models:/root/.cache/huggingface"]
    deploy: *gpu

  triton:
    <<: *service
    profiles: [real]
    image: nvcr.io/nvidia/tritonserver:26.10-py3
    command: [tritonserver, --model-repository=/models]
    shm_size: 1g
    volumes: ["${TRITON_MODELS:-./deploy/triton/models}:/models:ro"]
    deploy: *gpu

  qdrant:
    <<: *service
    profiles: [real]
    image: qdrant/qdrant:v1.20.2
    environment: {QDRANT__TELEMETRY_DISABLED: "true"}
    volumes: ["qdrant:/qdrant/storage"]

volumes:
  prometheus:
  models:
  qdrant:
