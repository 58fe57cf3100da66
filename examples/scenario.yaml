# For `gateway load`, with config/agent-chat.yaml on `gateway mock`. The plan gives the order of the stages.
stages:
  intent:
    path: /v2/models/intent/infer
    json: {inputs: [{name: TEXT, datatype: BYTES, shape: [1], data: ["{{prompt}}"]}]}
  retrieval:
    path: /collections/docs/points/query
    json: {query: "{{vector:8}}", limit: 3}
  generation:
    path: /v1/chat/completions
    think_ms: 5 # the application's own time before this call
    json:
      model: simulated
      messages: [{role: user, content: "{{prompt}}"}]
      max_tokens: "{{answer_tokens}}"
      stream: true
      stream_options: {include_usage: true}
  safety:
    path: /v2/models/safety/infer
    json: &checks {inputs: [{name: TEXT, datatype: BYTES, shape: [1], data: ["{{answer}}"]}]}
  extraction:
    path: /v2/models/extraction/infer
    json: *checks

mix:
  - {weight: 8, prompt_tokens: [50, 300], answer_tokens: [20, 60]}
  - {weight: 2, prompt_tokens: [1000, 2000], answer_tokens: 120, priority: low}
