# These need recording-rules.yml. Route on `severity` and `owner`; docs/runbook.md says what to do about each.
groups:
  - name: gateway-stage-alerts
    rules:
      - alert: StageP95NearBudget
        # Long answers are meant to take all that generation can borrow. Its median and its shortened answers alert.
        expr: |
          (
            stage:gateway_budget_use:p95_5m > 0.85 and stage:gateway_calls:increase5m >= 20
              unless on (pipeline, stage) gateway_stage_fills_allowance
          ) * on (pipeline, stage) group_left (owner) stage:gateway_owner:info
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}/{{ $labels.stage }} uses {{ $value | humanizePercentage }} of its budget at p95."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#stagep95nearbudget'

      - alert: StageP50NearBudget
        expr: |
          (stage:gateway_budget_use:p50_5m >= 0.85 and stage:gateway_calls:increase5m >= 20)
            * on (pipeline, stage) group_left (owner) stage:gateway_owner:info
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pipeline }}/{{ $labels.stage }} uses {{ $value | humanizePercentage }} of its budget at p50."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#stagep50nearbudget'

      - alert: BreakerOpen
        # One that closes after each probe is never open for long. One that gets no calls, such as a fallback's
        # after the primary has recovered, cannot close and harms nobody.
        expr: |
          (
            max by (pipeline, stage, upstream) (gateway_breaker_open unless min_over_time(gateway_breaker_idle[5m]) == 1) == 1
              or max by (pipeline, stage, upstream) (increase(gateway_breaker_trips_total[10m])) >= 3
          ) * on (pipeline, stage) group_left (owner) stage:gateway_owner:info
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The breaker of {{ $labels.pipeline }}/{{ $labels.stage }} for {{ $labels.upstream }} is open, or keeps opening."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#breakeropen'

      - alert: DegradedAnswersRising
        # Above 25%, or with 5% lost, it stays on even once that has become the usual share.
        expr: |
          (
            (
              stage:gateway_degraded_answers:ratio_rate10m > 0.25
                or stage:gateway_degraded_answers:ratio_rate10m
                  and ignoring (result) stage:gateway_answers:share10m{result="failed"} > 0.05
                or stage:gateway_degraded_answers:ratio_rate10m > 0.05
                  and stage:gateway_degraded_answers:ratio_rate10m
                    > 2 * avg_over_time(stage:gateway_degraded_answers:ratio_rate10m[6h] offset 30m)
            ) and stage:gateway_calls:increase5m >= 20
          ) * on (pipeline, stage) group_left (owner) stage:gateway_owner:info
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the answers of {{ $labels.pipeline }}/{{ $labels.stage }} are shortened, replaced or lost."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#degradedanswersrising'

      - alert: UpstreamRefusingCalls
        # A 4xx is usually one caller's mistake, and no other alert counts it. An expired key looks the same.
        expr: |
          (
            max by (pipeline, stage) (stage:gateway_answers:share10m{result="refused"}) > 0.5
              and stage:gateway_calls:increase5m >= 20
          ) * on (pipeline, stage) group_left (owner) stage:gateway_owner:info
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.pipeline }}/{{ $labels.stage }} get a 4xx from its upstream."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#upstreamrefusingcalls'

      - alert: StageSlowerThanLastWeek
        expr: |
          (
            stage:gateway_duration_seconds:mean1h / (stage:gateway_duration_seconds:mean1h offset 1w) - 1 > 0.25
              and stage:gateway_duration_seconds:mean1h - (stage:gateway_duration_seconds:mean1h offset 1w) > 0.002
          ) * on (pipeline, stage) group_left (owner) stage:gateway_owner:info
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.pipeline }}/{{ $labels.stage }} is {{ $value | humanizePercentage }} slower than at this hour last week."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#stageslowerthanlastweek'

  - name: gateway-pipeline-alerts
    rules:
      # 14.4 times the allowed share spends 2% of a month's misses in an hour, and 6 times spends 5% in six hours.
      # The caps keep a loose target from making them unreachable; the count keeps one miss at night from paging.
      - alert: PipelineBurningFast
        expr: |
          pipeline:gateway_runs_missed:ratio_rate1h > clamp_max(14.4 * pipeline:gateway_runs_missed:allowed_ratio, 0.9)
            and pipeline:gateway_runs_missed:ratio_rate5m > clamp_max(14.4 * pipeline:gateway_runs_missed:allowed_ratio, 0.9)
            and sum by (pipeline) (increase(gateway_runs_missed_total[1h])) >= 5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the last hour's runs of {{ $labels.pipeline }} were not answered on time."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#pipelineburningfast'

      - alert: PipelineBurningSlowly
        expr: |
          pipeline:gateway_runs_missed:ratio_rate6h > clamp_max(6 * pipeline:gateway_runs_missed:allowed_ratio, 0.75)
            and pipeline:gateway_runs_missed:ratio_rate30m > clamp_max(6 * pipeline:gateway_runs_missed:allowed_ratio, 0.75)
            and sum by (pipeline) (increase(gateway_runs_missed_total[6h])) >= 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the last six hours' runs of {{ $labels.pipeline }} were not answered on time."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#pipelineburningslowly'

      - alert: PipelineAboveTarget
        expr: |
          pipeline:gateway_duration_seconds:percentile5m > max by (pipeline, percentile) (gateway_pipeline_target_seconds)
            and on (pipeline) pipeline:gateway_runs:increase5m >= 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.percentile }} of {{ $labels.pipeline }} is {{ $value | humanizeDuration }}, above its target."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#pipelineabovetarget'

  - name: gateway-server-alerts
    rules:
      - alert: VllmOutOfKvCache
        # Once for each stage that uses the server, or just once if its scrape has no `upstream` label from the plan.
        expr: |
          upstream:gateway_stage:info * on (upstream) group_left () sum by (upstream) (instance:vllm_waiting_with_full_cache:count)
            or (instance:vllm_waiting_with_full_cache:count unless on (upstream) upstream:gateway_stage:info)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Requests are queueing in vLLM ({{ or $labels.instance $labels.upstream }}) while its KV cache is full."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#vllmoutofkvcache'

      - alert: GatewayDown
        expr: instance:gateway:up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The gateway at {{ $labels.instance }} does not answer."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#gatewaydown'

      - alert: GatewayMissing
        expr: absent(instance:gateway:up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus finds no gateway at all."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#gatewaymissing'

      - alert: GatewayLagging
        expr: histogram_quantile(0.99, sum by (job, instance, le) (rate(gateway_event_loop_lag_seconds_bucket[5m]))) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Deadlines on {{ $labels.instance }} are {{ $value | humanizeDuration }} late at p99."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#gatewaylagging'

      - alert: GatewayOutOfConnections
        expr: sum by (job, instance) (increase(gateway_refused_connections_total{reason="too_many_connections"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The gateway at {{ $labels.instance }} has all the connections that it may, and refuses more."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#gatewayoutofconnections'

      - alert: PlanNotApplied
        expr: gateway_plan_broken == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The gateway at {{ $labels.instance }} refuses its edited plan, and could not start with it."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#plannotapplied'

      - alert: StoreUnavailable
        expr: avg_over_time(gateway_store_up[3m]) < 0.6 and gateway_store_up
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The gateway at {{ $labels.instance }} finds its store slow or gone, and goes on alone."
          runbook_url: '{{ or $externalLabels.gateway_docs "docs" }}/runbook.md#storeunavailable'
