# Budgets, targets and owners all come from the gateway's own metrics, so editing a plan changes nothing here.
groups:
  - name: gateway-stages
    rules:
      # One series a stage, even while gateways with the old and the new plan run side by side.
      - record: stage:gateway_owner:info
        expr: topk by (pipeline, stage) (1, max by (pipeline, stage, owner) (gateway_stage_info))

      - record: stage:gateway_calls:increase5m
        expr: sum by (pipeline, stage) (increase(gateway_stage_duration_seconds_count[5m]))

      - record: stage:gateway_budget_use:p50_5m
        expr: histogram_quantile(0.5, sum by (pipeline, stage, le) (rate(gateway_stage_budget_utilization_ratio_bucket[5m])))

      - record: stage:gateway_budget_use:p95_5m
        expr: histogram_quantile(0.95, sum by (pipeline, stage, le) (rate(gateway_stage_budget_utilization_ratio_bucket[5m])))

      - record: stage:gateway_degraded_answers:ratio_rate10m
        expr: |
          sum by (pipeline, stage) (rate(gateway_answers_total{result=~"shortened|failed"}[10m]))
            / (sum by (pipeline, stage) (rate(gateway_answers_total[10m])) > 0)

      - record: stage:gateway_answers:share10m
        expr: |
          sum by (pipeline, stage, result) (rate(gateway_answers_total[10m]))
            / ignoring (result) group_left () (sum by (pipeline, stage) (rate(gateway_answers_total[10m])) > 0)

      # The mean, since a percentile's estimate moves with the bucket edges, and those move with the plan.
      - record: stage:gateway_duration_seconds:mean1h
        expr: |
          sum by (pipeline, stage) (increase(gateway_stage_duration_seconds_sum[1h]))
            / (sum by (pipeline, stage) (increase(gateway_stage_duration_seconds_count[1h])) >= 200)

  - name: gateway-pipelines
    rules:
      - record: pipeline:gateway_runs:increase5m
        expr: sum by (pipeline) (increase(gateway_runs_total[5m]))

      - record: pipeline:gateway_duration_seconds:percentile5m
        expr: histogram_quantile(0.5, sum by (pipeline, le) (rate(gateway_pipeline_duration_seconds_bucket[5m])))
        labels: {percentile: p50}
      - record: pipeline:gateway_duration_seconds:percentile5m
        expr: histogram_quantile(0.95, sum by (pipeline, le) (rate(gateway_pipeline_duration_seconds_bucket[5m])))
        labels: {percentile: p95}
      - record: pipeline:gateway_duration_seconds:percentile5m
        expr: histogram_quantile(0.99, sum by (pipeline, le) (rate(gateway_pipeline_duration_seconds_bucket[5m])))
        labels: {percentile: p99}

      - record: pipeline:gateway_runs_missed:allowed_ratio
        expr: 1 - min by (pipeline) (gateway_pipeline_on_time_target_ratio)

      - record: pipeline:gateway_runs_missed:ratio_rate5m
        expr: sum by (pipeline) (rate(gateway_runs_missed_total[5m])) / (sum by (pipeline) (rate(gateway_runs_total[5m])) > 0)
      - record: pipeline:gateway_runs_missed:ratio_rate30m
        expr: sum by (pipeline) (rate(gateway_runs_missed_total[30m])) / (sum by (pipeline) (rate(gateway_runs_total[30m])) > 0)
      - record: pipeline:gateway_runs_missed:ratio_rate1h
        expr: sum by (pipeline) (rate(gateway_runs_missed_total[1h])) / (sum by (pipeline) (rate(gateway_runs_total[1h])) > 0)
      - record: pipeline:gateway_runs_missed:ratio_rate6h
        expr: sum by (pipeline) (rate(gateway_runs_missed_total[6h])) / (sum by (pipeline) (rate(gateway_runs_total[6h])) > 0)

  - name: gateway-servers
    rules:
      # A gateway is a target of the job `gateway`, or any other that has ever had a gateway's metrics.
      - record: instance:gateway:up
        expr: up{job="gateway"} or (up and on (job, instance) (gateway_build_info or instance:gateway:up))

      # Each stage that uses an upstream, with its owner.
      - record: upstream:gateway_stage:info
        expr: |
          max by (upstream, pipeline, stage) (gateway_stage_upstream_info)
            * on (pipeline, stage) group_left (owner) topk by (pipeline, stage) (1, gateway_stage_info)

      # Waiting requests, where the KV cache is full and the queue is growing or stays long.
      - record: instance:vllm_waiting_with_full_cache:count
        expr: |
          sum by (job, instance, upstream, model_name) (
            (vllm:num_requests_waiting > 0)
              and (deriv(vllm:num_requests_waiting[5m]) > 0 or min_over_time(vllm:num_requests_waiting[5m]) >= 5)
              and avg_over_time(vllm:kv_cache_usage_perc[5m]) > 0.9
          )
