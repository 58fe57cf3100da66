# For docker-compose.yml. In a Prometheus of your own, the two rule files are all that you need.
global:
  scrape_interval: 5s
  evaluation_interval: 15s
  # external_labels: {gateway_docs: "https://git.example.com/gateway/docs"} # makes runbook_url a full link

rule_files: [recording-rules.yml, alerts.yml]

scrape_configs:
  - job_name: gateway
    static_configs:
      - targets: ["gateway:8701"]

  # `upstream` is the server's name in the plan. With it, an alert about a server names its stage and owner.
  - job_name: simulated-servers
    static_configs:
      - {targets: ["mock:8713", "mock:8716"], labels: {upstream: llm}}
      - {targets: ["mock:8717"], labels: {upstream: small-llm}}
      - {targets: ["mock:8711", "mock:8714", "mock:8715"]}

  # The profiles' services are looked up by name, so that without a profile they are not there, rather than down.
  - job_name: real-servers
    dns_sd_configs:
      - {names: [rag-gateway, second-gateway], type: A, port: 8701}
      - {names: [vllm], type: A, port: 8000}
      - {names: [triton], type: A, port: 8002}
    relabel_configs:
      - {source_labels: [__meta_dns_name], target_label: instance}
      - {source_labels: [__meta_dns_name], regex: vllm, target_label: upstream, replacement: llm}
