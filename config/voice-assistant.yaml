# yaml-language-server: $schema=plan.schema.json
#
# A voice assistant: 800 ms from the end of speech to the first sound of the reply.
# Stages with no upstream are the application's own time: named, owned and reserved, never called.
version: 1

upstreams:
  speech-to-text: {kind: openai, urls: ["${STT_URL:-http://whisper:8000}"]}
  llm:            {kind: openai, urls: ["${LLM_URL:-http://vllm:8000}"]}
  text-to-speech: {kind: openai, urls: ["${TTS_URL:-http://tts:8000}"]}

pipelines:
  voice:
    budget_ms: 800
    borrow: true
    stages:
      # A run's clock starts at its first call. To count the capture too, send what is left
      # after it as X-Remaining-Budget-Ms with that call.
      - {name: capture, budget_ms: 40, owner: client}

      - name: transcribe
        upstream: speech-to-text
        budget_ms: 180

      - name: reply
        upstream: llm
        budget_ms: 280
        min_ms: 200
        finish: {}
        until: first_token # speech starts while the rest is still being written
        idle_ms: 1s
        stream_ms: 30s
        fallback:
          - static: {text: "Sorry, could you say that again?"}

      # The run ends with the first sound. Send later sentences without the id: each then gets this budget.
      - name: speak
        upstream: text-to-speech
        budget_ms: 170
        until: first_token # here, the first byte of audio
        idle_ms: 1s

      - {name: playback, budget_ms: 50, owner: client}
