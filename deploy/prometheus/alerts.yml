# The rules assume that the workers are scraped as the job "warmstart".
groups:
  - name: warmstart
    rules:
      - alert: WarmstartDown
        expr: up{job="warmstart"} == 0 or absent(up{job="warmstart"})
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "A worker does not answer."}

      - alert: WarmstartNotReady
        expr: warmstart_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A worker lacks the model or settings in force, its consumer group or Redis."}

      - alert: WarmstartStalled
        expr: warmstart_lag_events > 0 and sum without (outcome) (rate(warmstart_events_total[2m])) == 0
        for: 3m
        labels: {severity: critical}
        annotations: {summary: "Events are waiting, and the worker applies none."}

      - alert: WarmstartLagging
        # By the delay too, since a small lag is a long one for a slow worker.
        expr: >
          sum without (kind) (warmstart_lag_events) > 100000
          or histogram_quantile(0.99, rate(warmstart_event_to_list_seconds_bucket[5m])) > 30
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Lists are falling behind the events."}

      - alert: WarmstartOldLists
        expr: warmstart_list_age_seconds{lists="recent_users"} > 300 or warmstart_list_age_seconds > 7200
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Idle users' lists lag behind what others do. Raise refresh_share, or add workers."}

      # These three compare a counter with its past, or with 0 if it has none: increase() would miss
      # what a worker counts before it is first scraped, which is when it finds most losses.
      - alert: WarmstartDeadLetters
        expr: >
          warmstart_events_total{outcome="dead_letter"} > 0
          unless warmstart_events_total == warmstart_events_total offset 15m
        labels: {severity: warning}
        annotations: {summary: "Events could not be used. See `warmstart dead-letters list`."}

      - alert: WarmstartEventsLost
        expr: warmstart_lost_events_total > 0 unless warmstart_lost_events_total == warmstart_lost_events_total offset 1h
        labels: {severity: critical}
        annotations: {summary: "Kafka dropped events that Redis lacks. Restore Redis, or backfill."}

      - alert: WarmstartLogTruncated
        expr: >
          warmstart_truncated_logs_total > 0
          unless warmstart_truncated_logs_total == warmstart_truncated_logs_total offset 1h
        labels: {severity: critical}
        annotations: {summary: "Kafka lost acknowledged records. Back up Redis, and check the topics' replication."}

      - alert: WarmstartRedisRebuilt
        expr: >
          warmstart_redis_rebuilds_total > 0
          unless warmstart_redis_rebuilds_total == warmstart_redis_rebuilds_total offset 1h
        labels: {severity: warning}
        annotations: {summary: "Redis came back with less than it had, and is rebuilt from Kafka."}

      - alert: WarmstartRedisErrors
        expr: rate(warmstart_redis_errors_total[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations: {summary: "Calls to Redis keep failing."}

      - alert: WarmstartStaleModel
        expr: warmstart_model_age_seconds > 7 * 86400
        labels: {severity: warning}
        annotations: {summary: "The model is over a week old. See why retraining adds no version."}

      - alert: WarmstartModelRefused
        expr: warmstart_model_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The current model version cannot be loaded, so an older one is serving."}
