# For `promtool test rules`. Each case has a fleet in trouble, and one that only looks so.
rule_files: [../../../monitoring/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: Redis is down for a fleet, or for one gateway
    interval: 1m
    input_series:
      - {series: 'duplexfleet_redis_up{namespace="down", instance="a"}', values: 1 0x5}
      - {series: 'duplexfleet_redis_up{namespace="down", instance="b"}', values: 1 0x5}
      - {series: 'duplexfleet_redis_up{namespace="split", instance="a"}', values: 1 0x5}
      - {series: 'duplexfleet_redis_up{namespace="split", instance="b"}', values: 1x6}
    promql_expr_test:
      - expr: &firing group by (alertname, namespace, kind) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="DuplexfleetRedisDown", namespace="down"}', value: 1}
          - {labels: '{alertname="DuplexfleetGatewayCutOff", namespace="split"}', value: 1}

  - name: Redis refuses writes, fills up, or is well
    interval: 1m
    input_series:
      - {series: 'duplexfleet_redis_up{namespace="replica", instance="a"}', values: 1x6}
      - {series: 'duplexfleet_redis_writable{namespace="replica", instance="a"}', values: 1 0x5}
      - {series: 'duplexfleet_redis_memory_ratio{namespace="full", instance="a"}', values: 0.85x6}
      - {series: 'duplexfleet_redis_memory_ratio{namespace="well", instance="a"}', values: 0.5x6}
      - {series: 'duplexfleet_redis_failing_primaries{namespace="short", instance="a"}', values: 0 1x5}
      - {series: 'duplexfleet_redis_failing_primaries{namespace="well", instance="a"}', values: 0x4 1 0}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="DuplexfleetRedisRefusesWrites", namespace="replica"}', value: 1}
          - {labels: '{alertname="DuplexfleetRedisNearlyFull", namespace="full"}', value: 1}
          - {labels: '{alertname="DuplexfleetRedisPrimaryFailing", namespace="short"}', value: 1}

  - name: All gateways vanish, or one is replaced
    interval: 1m
    input_series:
      - {series: 'duplexfleet_redis_up{namespace="gone", instance="a"}', values: 1 1 stale}
      - {series: 'duplexfleet_redis_up{namespace="rolled", instance="a"}', values: 1 1 stale}
      - {series: 'duplexfleet_redis_up{namespace="rolled", instance="b"}', values: _ 1x9}
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples:
          - {labels: '{alertname="DuplexfleetNoGateway", namespace="gone"}', value: 1}

  - name: A pool stays empty after its callers gave up, sleeps, or wakes in time
    interval: 1m
    input_series:
      - {series: 'duplexfleet_fleet_workers{kind="voice"}', values: 0x12}
      - {series: 'duplexfleet_fleet_waiting_callers{kind="voice"}', values: 1x4 0x7}
      - {series: 'duplexfleet_fleet_workers{kind="vision"}', values: 0x12}
      - {series: 'duplexfleet_fleet_waiting_callers{kind="vision"}', values: 0x12}
      - {series: 'duplexfleet_fleet_workers{kind="video"}', values: 0x4 1x7}
      - {series: 'duplexfleet_fleet_waiting_callers{kind="video"}', values: 1x4 0x7}
    alert_rule_test:
      - alertname: DuplexfleetPoolEmpty
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, kind: voice}
            exp_annotations:
              summary: Callers have waited for voice, and no worker has come.
              description: See whether its pods are pending, loading or failing.

  - name: Calls fail by the fleet's fault, by their own, or just once
    interval: 1m
    input_series:
      - {series: 'duplexfleet_sessions_opened_total{namespace="ours"}', values: 0+20x20}
      - {series: 'duplexfleet_session_errors_total{namespace="ours", code="worker_lost"}', values: 0+1x20}
      - {series: 'duplexfleet_sessions_opened_total{namespace="theirs"}', values: 0+20x20}
      - {series: 'duplexfleet_session_errors_total{namespace="theirs", code="idle_timeout"}', values: 0+9x20}
      - {series: 'duplexfleet_sessions_opened_total{namespace="quiet"}', values: 0+1x20}
      - {series: 'duplexfleet_session_errors_total{namespace="quiet", code="model_error"}', values: 0x14 1x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="DuplexfleetCallsFailing", namespace="ours"}', value: 1}

  - name: Everybody is refused, or one tenant is over its limit
    interval: 1m
    input_series:
      - {series: 'duplexfleet_sessions_opened_total{namespace="full"}', values: 0x15}
      - {series: 'duplexfleet_refusals_total{namespace="full", code="at_capacity"}', values: 0+5x15}
      - {series: 'duplexfleet_sessions_opened_total{namespace="fair"}', values: 0+1x15}
      - {series: 'duplexfleet_refusals_total{namespace="fair", code="too_many_sessions"}', values: 0+5x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="DuplexfleetCallersRefused", namespace="full"}', value: 1}

  - name: A worker is overloaded again and again, or was once
    interval: 1m
    input_series:
      - {series: 'duplexfleet_worker_overloaded{kind="voice"}', values: 1 0 1 0 1 0 1 0 1 0 1 0 1 0 1 0}
      - {series: 'duplexfleet_worker_overloaded{kind="video"}', values: 0x8 1 1 0x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="DuplexfleetWorkerOverloaded", kind="voice"}', value: 1}

  - name: Workers keep dying, or one has
    interval: 1m
    input_series:
      - {series: 'duplexfleet_failovers_total{kind="voice"}', values: 0 8x5 16x5 24x5}
      - {series: 'duplexfleet_failovers_total{kind="video"}', values: 0 8x17}
    promql_expr_test:
      - expr: *firing
        eval_time: 17m
        exp_samples:
          - {labels: '{alertname="DuplexfleetWorkersDying", kind="voice"}', value: 1}

  - name: A stage stays down, or is back within a minute
    interval: 1m
    input_series:
      - {series: 'duplexfleet_stage_up{namespace="down", kind="voice", stage="speech"}', values: 1 0x5}
      - {series: 'duplexfleet_stage_up{namespace="back", kind="voice", stage="speech"}', values: 1x3 0 1}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="DuplexfleetStageDown", namespace="down", kind="voice"}', value: 1}

  - name: A gateway is short of CPU, and a worker merely uses it
    interval: 1m
    input_series:
      - {series: 'duplexfleet_redis_up{namespace="busy", instance="gateway"}', values: 1x15}
      - {series: 'process_cpu_seconds_total{namespace="busy", instance="gateway"}', values: 0+57x15}
      - {series: 'process_cpu_seconds_total{namespace="fine", instance="worker"}', values: 0+240x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="DuplexfleetGatewayBusy", namespace="busy"}', value: 1}

  - name: Jobs have no runner, or a busy one, or there are none
    interval: 1m
    input_series:
      - {series: 'duplexfleet_fleet_queued_jobs{namespace="stuck"}', values: 3x6}
      - {series: 'duplexfleet_fleet_has_job_runner{namespace="stuck"}', values: 0x6}
      - {series: 'duplexfleet_fleet_queued_jobs{namespace="busy"}', values: 300x6}
      - {series: 'duplexfleet_fleet_has_job_runner{namespace="busy"}', values: 1x6}
      - {series: 'duplexfleet_fleet_queued_jobs{namespace="unused"}', values: 0x6}
      - {series: 'duplexfleet_fleet_has_job_runner{namespace="unused"}', values: 0x6}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="DuplexfleetNoJobRunner", namespace="stuck"}', value: 1}

  - name: One stage is slow for a tenth of the turns, and another for a hundredth
    interval: 1m
    input_series:
      - {series: 'duplexfleet_turn_stage_seconds_bucket{kind="voice", stage="transcript", le="3.0"}', values: 0+90x20}
      - {series: 'duplexfleet_turn_stage_seconds_bucket{kind="voice", stage="transcript", le="5.0"}', values: 0+100x20}
      - {series: 'duplexfleet_turn_stage_seconds_bucket{kind="voice", stage="transcript", le="+Inf"}', values: 0+100x20}
      - {series: 'duplexfleet_turn_stage_seconds_bucket{kind="voice", stage="first_audio", le="3.0"}', values: 0+99x20}
      - {series: 'duplexfleet_turn_stage_seconds_bucket{kind="voice", stage="first_audio", le="5.0"}', values: 0+100x20}
      - {series: 'duplexfleet_turn_stage_seconds_bucket{kind="voice", stage="first_audio", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: DuplexfleetSlowStage
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, stage: transcript}
            exp_annotations:
              summary: One turn in twenty spends more than 3 s in transcript.
              description: See what to do for that stage in docs/latency.md.

  - name: Callers give up, replies fail at once, or callers only go on speaking
    interval: 1m
    input_series:
      - {series: 'duplexfleet_first_output_seconds_count{namespace="stuck", kind="voice"}', values: 0+0x20}
      - {series: 'duplexfleet_unanswered_seconds_count{namespace="stuck", kind="voice", outcome="abandoned"}', values: 0+20x20}
      - {series: 'duplexfleet_unanswered_seconds_bucket{namespace="stuck", kind="voice", outcome="abandoned", le="3.0"}', values: 0+0x20}
      - {series: 'duplexfleet_first_output_seconds_count{namespace="failing", kind="voice"}', values: 0+100x20}
      - {series: 'duplexfleet_unanswered_seconds_count{namespace="failing", kind="voice", outcome="failed"}', values: 0+20x20}
      - {series: 'duplexfleet_unanswered_seconds_bucket{namespace="failing", kind="voice", outcome="failed", le="3.0"}', values: 0+20x20}
      - {series: 'duplexfleet_unanswered_seconds_bucket{namespace="failing", kind="voice", outcome="cancelled", le="3.0"}', values: 0x20}
      - {series: 'duplexfleet_first_output_seconds_count{namespace="chatty", kind="voice"}', values: 0+100x20}
      - {series: 'duplexfleet_unanswered_seconds_count{namespace="chatty", kind="voice", outcome="cancelled"}', values: 0+20x20}
      - {series: 'duplexfleet_unanswered_seconds_bucket{namespace="chatty", kind="voice", outcome="cancelled", le="3.0"}', values: 0+20x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="DuplexfleetCallersUnanswered", namespace="stuck"}', value: 1}
          - {labels: '{alertname="DuplexfleetCallersUnanswered", namespace="failing"}', value: 1}
