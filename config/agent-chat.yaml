# yaml-language-server: $schema=plan.schema.json
#
# Agent chat: five stages inside 3,000 ms. The default URLs are those of `gateway mock`.
version: 1
store: ${STORE_URL:-} # with a Valkey here, several gateways share runs, the cache and the limits

upstreams:
  intent:     {kind: triton, urls: ["${INTENT_URL:-http://127.0.0.1:8711}"], pool: classifiers}
  vectors:    {kind: qdrant, urls: ["${RETRIEVAL_URL:-http://127.0.0.1:8712}"]}
  safety:     {kind: triton, urls: ["${SAFETY_URL:-http://127.0.0.1:8714}"], pool: classifiers}
  extraction: {kind: triton, urls: ["${EXTRACTION_URL:-http://127.0.0.1:8715}"], pool: classifiers}
  small-llm:  {kind: openai, urls: ["${SMALL_GENERATION_URL:-http://127.0.0.1:8717}"], max_concurrency: 12}
  llm:
    kind: openai
    urls: # two replicas: calls go to the one that is writing faster
      - ${GENERATION_URL:-http://127.0.0.1:8713}
      - ${SECOND_GENERATION_URL:-http://127.0.0.1:8716}
    max_concurrency: 32 # for both together: with more, every answer would be slow and short

pools:
  classifiers: {max_concurrency: 32} # three models on one GPU

pipelines:
  chat:
    budget_ms: 3000
    # A stage may use whatever the later ones' budgets leave, so generation gets all that the first two save.
    borrow: true
    # For dashboards and alerts. The longest answers are meant to use nearly all of the budget.
    targets: {p50_ms: 1500, p95_ms: 2950, p99_ms: 3000}
    stages:
      - name: intent
        upstream: intent
        budget_ms: 80
        priority: high
        max_ms: 160 # a straggler here should not spend time that generation can turn into words
        hedge: {}   # a call that is slower than 95% of the others gets a second copy
        fallback:
          # Triton has no neutral answer, so name the one that the application can go on with.
          - static:
              json:
                model_name: intent
                outputs: [{name: LABEL, datatype: BYTES, shape: [1], data: [general]}]

      - name: retrieval
        upstream: vectors
        budget_ms: 150
        max_ms: 300
        hedge: {}
        fallback: [cache, skip] # the last answer to the same query, or else no points at all

      - name: generation
        upstream: llm
        budget_ms: 2000
        min_ms: 600 # when a run is late, earlier stages still leave it time for a short answer
        finish: {}  # use the small model when this one would not finish, and end a cut answer at a sentence
        hedge: {}   # copies race only to the first token, but each repeats the work of reading the prompt
        retry: {}
        fallback:
          - upstream: small-llm
          - static: {text: "Sorry, that took too long. Please try again."}

      # No fallback: an answer that was not checked must not be shown, so this stage fails closed.
      # Rather than lose the run, it waits through extraction's time too, which leaves room for a hedge.
      - name: safety
        upstream: safety
        budget_ms: 100
        priority: high
        owner: trust
        batch: {}
        hedge: {}
        retry: {}

      # Optional: nothing is kept for it when a run is late. Its budget is small because the longest answers are
      # cut to leave it; after any other answer it borrows what is left.
      - name: extraction
        upstream: extraction
        budget_ms: 110
        optional: true
        priority: low
        hedge: {}
        fallback:
          - static:
              json:
                model_name: extraction
                outputs: [{name: ENTITIES, datatype: BYTES, shape: [0], data: []}]
