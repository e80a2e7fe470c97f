# Prometheus alerting rules. Fleets are told apart by `namespace`; with one fleet it may be absent.
# Every gateway reports the duplexfleet_fleet_* gauges alike, so they are never summed.
groups:
  - name: duplexfleet-callers
    rules:
      - alert: DuplexfleetCallsFailing
        expr: |
          sum by (namespace) (rate(duplexfleet_session_errors_total{
            code=~"worker_lost|session_crashed|redis_unavailable|model_error|internal_error|shutting_down"
          }[10m]))
          > 0.01 * sum by (namespace) (rate(duplexfleet_sessions_opened_total[10m]))
          and
          sum by (namespace) (increase(duplexfleet_session_errors_total{
            code=~"worker_lost|session_crashed|redis_unavailable|model_error|internal_error|shutting_down"
          }[10m])) >= 3
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The fleet ends more than 1% of its calls with an error.
          description: The dashboard has the codes, and the gateways' logs have the sessions.

      - alert: DuplexfleetCallersRefused
        expr: |
          sum by (namespace) (rate(duplexfleet_refusals_total{code=~"at_capacity|no_worker"}[5m]))
          > 0.05 * sum by (namespace) (rate(duplexfleet_sessions_opened_total[5m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: For every twenty callers who get a slot, more than one is refused.
          description: Add workers, or see `duplexfleet limits` and each pool's maxReplicaCount.

      - alert: DuplexfleetSlowAnswers
        expr: |
          histogram_quantile(0.95, sum by (namespace, le) (
            rate(duplexfleet_first_output_seconds_bucket{kind="voice"}[5m])
          )) > 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One spoken answer in twenty takes more than 3 s to begin.
          description: The dashboard has the stages, and docs/latency.md says what to do for each.

      - alert: DuplexfleetCallersUnanswered
        # A caller who cancels within 3 s has usually just gone on speaking.
        expr: |
          (
            sum by (namespace) (rate(duplexfleet_unanswered_seconds_count{kind="voice"}[5m]))
            - sum by (namespace) (rate(duplexfleet_unanswered_seconds_bucket{
              kind="voice", le="3.0", outcome!="failed"
            }[5m]))
          )
          > 0.05 * sum by (namespace) (rate(duplexfleet_first_output_seconds_count{kind="voice"}[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: For every twenty answers, more than one fails or is given up before any sound.
          description: >-
            `duplexfleet tail --turns` shows where a call was stuck. If that is `unreported`,
            look at duplexfleet_stage_first_output_seconds and duplexfleet_stage_up.

      - alert: DuplexfleetAudioDropped
        # Only lockstep: a vision worker skips windows by design.
        expr: sum by (namespace) (rate(duplexfleet_dropped_frames_total{kind="lockstep"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Full-duplex calls keep losing the caller's audio.
          description: The workers are more than 4 s behind. Lower their --slots.

  - name: duplexfleet-causes
    rules:
      - alert: DuplexfleetSlowStage
        expr: |
          histogram_quantile(0.95, sum by (namespace, stage, le) (
            rate(duplexfleet_turn_stage_seconds_bucket{kind="voice", stage!="unreported"}[5m])
          )) > 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One turn in twenty spends more than 3 s in {{ $labels.stage }}.
          description: See what to do for that stage in docs/latency.md.

      - alert: DuplexfleetNoGateway
        expr: |
          group by (namespace) (max_over_time(duplexfleet_redis_up[6h]))
          unless group by (namespace) (duplexfleet_redis_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway of this fleet can be scraped.
          description: Either all are down, or the other alerts and the pools' scaling are blind.

      - alert: DuplexfleetRedisDown
        expr: max by (namespace) (duplexfleet_redis_up) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: No gateway reaches Redis.
          description: Calls end after --outage-timeout. Run `duplexfleet doctor`.

      - alert: DuplexfleetRedisRefusesWrites
        expr: duplexfleet_redis_writable == 0 and duplexfleet_redis_up == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: Redis answers gateway {{ $labels.instance }}, but refuses its writes.
          description: It is a replica, cannot save, or its ACL has changed. Run `duplexfleet doctor`.

      - alert: DuplexfleetRedisPrimaryFailing
        expr: max by (namespace) (duplexfleet_redis_failing_primaries) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A primary of the Redis Cluster takes no writes, and no replica has taken over.
          description: Its calls end after --outage-timeout, and the others go on. Run `duplexfleet doctor`.

      - alert: DuplexfleetRedisNearlyFull
        expr: max by (namespace) (duplexfleet_redis_memory_ratio) > 0.8
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Redis has used over 80% of its maxmemory.
          description: Uploads have stopped. Recordings stop at 85%, and new calls at 90%. Raise maxmemory.

      - alert: DuplexfleetGatewayCutOff
        expr: duplexfleet_redis_up == 0 and on (namespace) duplexfleet_redis_up == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ $labels.instance }} cannot reach Redis, though others can.
          description: Check its node's network, and its password.

      - alert: DuplexfleetGatewayBusy
        expr: rate(process_cpu_seconds_total[2m]) > 0.85 and duplexfleet_redis_up
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Gateway {{ $labels.instance }} has nearly used up the one core that it can use.
          description: Add gateways. Calls stay where they are until they end.

      - alert: DuplexfleetPoolEmpty
        # A pool at zero that nobody waits for is as it should be.
        expr: |
          max by (namespace, kind) (duplexfleet_fleet_workers) == 0
          and max by (namespace, kind) (max_over_time(duplexfleet_fleet_waiting_callers[10m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Callers have waited for {{ $labels.kind }}, and no worker has come.
          description: See whether its pods are pending, loading or failing.

      - alert: DuplexfleetPoolFull
        expr: |
          max by (namespace, kind) (duplexfleet_fleet_free_slots) == 0
          and max by (namespace, kind) (duplexfleet_fleet_workers) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.kind }} pool has no free slot.
          description: New callers wait, and the calls of a worker that dies have nowhere to go.

      - alert: DuplexfleetWorkersDying
        # Longer than the window, so that one death, which calls survive, stays quiet.
        expr: sum by (namespace, kind) (increase(duplexfleet_failovers_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls of {{ $labels.kind }} keep losing their workers.
          description: Look for workers that are killed for their memory, or stuck in a step.

      - alert: DuplexfleetWorkerOverloaded
        # A share of the time, because a worker that catches up takes callers and falls behind again.
        expr: avg_over_time(duplexfleet_worker_overloaded[10m]) > 0.3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} keeps falling behind, and turning callers away.
          description: Its calls are answered late. Lower its --slots, and add workers.

      - alert: DuplexfleetStageDown
        expr: duplexfleet_stage_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.stage }} stage of worker {{ $labels.instance }} does not work.
          description: Its calls fail, and new ones prefer other workers. See its log, and that stage's server.

      - alert: DuplexfleetSlowTicks
        expr: |
          histogram_quantile(0.95, sum by (namespace, instance, le) (
            rate(duplexfleet_step_seconds_bucket{kind="lockstep"}[2m])
          )) > 0.08
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} takes longer over a frame than the frame lasts.
          description: Its calls fall behind. Lower its --slots.

      - alert: DuplexfleetJobsStarved
        expr: max by (namespace, kind) (duplexfleet_fleet_waiting_jobs) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Jobs have been waiting for {{ $labels.kind }} slots for an hour.
          description: They give way to live callers. Add workers.

      - alert: DuplexfleetNoJobRunner
        expr: |
          max by (namespace) (duplexfleet_fleet_queued_jobs) > 0
            and max by (namespace) (duplexfleet_fleet_has_job_runner) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Jobs are queued, and no runner is live.
          description: Start `duplexfleet jobs`, or see the log of the one that should be running.
