# yaml-language-server: $schema=plan.schema.json
#
# Fraud scoring inside 50 ms. A payment always gets a decision; a late one goes to review.
version: 1

upstreams:
  features: {kind: http,   urls: ["${FEATURES_URL:-http://feature-store:6566}"]}
  scorer:   {kind: triton, urls: ["${TRITON_URL:-http://triton:8000}"]}

pipelines:
  fraud:
    budget_ms: 50
    borrow: true
    stages:
      - name: features
        upstream: features
        budget_ms: 15
        max_ms: 20
        idempotent: true # every call is a read, so connections can be reused
        fallback: [skip] # 204: the model scores the payment's own fields

      - name: score
        upstream: scorer
        budget_ms: 22
        min_ms: 15
        owner: risk
        hedge: {quantile: 0.9, max_extra: 0.15}
        breaker: {window_s: 2, open_s: 2} # notice trouble, and its end, sooner than the defaults do
        fallback:
          # A score that the rules send to review. X-Budget-Outcome says `static`, so it cannot pass for a real one.
          - static:
              json:
                model_name: fraud
                outputs: [{name: SCORE, datatype: FP32, shape: [1, 1], data: [0.5]}]

      - {name: rules, budget_ms: 5, owner: payments}
