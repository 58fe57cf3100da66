# yaml-language-server: $schema=plan.schema.json
#
# Two teams and several models on shared servers. Each team gives its SDK its own key as api_key, and any model's name.
version: 1

auth:
  api_key: true # the key may come as the SDK's own, and is not forwarded
  keys:
    # Set these two variables: the defaults are only there so that the plan can be tried.
    support:   {key: "${SUPPORT_KEY:-support-example-key}", pipelines: [chat], weight: 3}
    marketing: {key: "${MARKETING_KEY:-marketing-example-key}", pipelines: [chat, drafts]}

upstreams:
  # These may serve different models. A call goes to those that list its own.
  llms:
    kind: openai
    urls: ["${LLM_URL:-http://vllm-a:8000}", "${SECOND_LLM_URL:-http://vllm-b:8000}"]
    # While both teams have more than fits, support gets three quarters of the slot time. Either may use it all alone.
    max_concurrency: 32

pipelines:
  chat:
    budget_ms: 3000
    stages:
      - {name: generation, upstream: llms, budget_ms: 3000, finish: {}, retry: {}}

  drafts:
    budget_ms: 20s
    stages:
      - {name: generation, upstream: llms, budget_ms: 20s, finish: {}, retry: {}}
