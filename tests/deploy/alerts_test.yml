# For `promtool test rules`. Worker "a" has the fault and "b" does not.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: a worker that stays down, but not one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="warmstart", instance="a"}', values: 1 0x10}
      - {series: 'up{job="warmstart", instance="b"}', values: 1 1 1 1 0 1x10}
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: [{labels: '{alertname="WarmstartDown", instance="a"}', value: 1}]

  - name: no worker at all
    interval: 1m
    promql_expr_test:
      - {expr: *firing, eval_time: 3m, exp_samples: [{labels: '{alertname="WarmstartDown"}', value: 1}]}

  - name: not ready for long, but not while starting
    interval: 1m
    input_series:
      - &up {series: 'up{job="warmstart", instance="a"}', values: 1x200}
      - {series: 'warmstart_ready{instance="a"}', values: 0x10}
      - {series: 'warmstart_ready{instance="b"}', values: 0 0 0 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="WarmstartNotReady", instance="a"}', value: 1}]}

  - name: stalled ratings while items flow, but not a busy or an idle worker
    interval: 1m
    input_series:
      - *up
      - {series: 'warmstart_lag_events{instance="a", kind="ratings"}', values: 5x10}
      - {series: 'warmstart_events_total{instance="a", kind="ratings", outcome="applied"}', values: 100x10}
      - {series: 'warmstart_events_total{instance="a", kind="items", outcome="applied"}', values: 0+9x10}
      - {series: 'warmstart_lag_events{instance="b", kind="ratings"}', values: 5x10}
      - {series: 'warmstart_events_total{instance="b", kind="ratings", outcome="applied"}', values: 0+9x10}
      - {series: 'warmstart_events_total{instance="b", kind="ratings", outcome="ignored"}', values: 0x10}
      - {series: 'warmstart_lag_events{instance="b", kind="items"}', values: 0x10}
      - {series: 'warmstart_events_total{instance="b", kind="items", outcome="applied"}', values: 7x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="WarmstartStalled", instance="a"}', value: 1}]}

  - name: a large lag that lasts, but not a burst
    interval: 1m
    input_series:
      - *up
      - {series: 'warmstart_lag_events{instance="a", kind="ratings"}', values: 200000x15}
      - {series: 'warmstart_lag_events{instance="b", kind="ratings"}', values: 0x6 200000x5 0x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 11m, exp_samples: [{labels: '{alertname="WarmstartLagging", instance="a"}', value: 1}]}

  - name: long delays
    interval: 1m
    input_series:
      - *up
      - {series: 'warmstart_event_to_list_seconds_bucket{instance="a", le="30.0"}', values: 0+90x20}
      - {series: 'warmstart_event_to_list_seconds_bucket{instance="a", le="60.0"}', values: 0+100x20}
      - {series: 'warmstart_event_to_list_seconds_bucket{instance="a", le="+Inf"}', values: 0+100x20}
      - {series: 'warmstart_event_to_list_seconds_bucket{instance="b", le="30.0"}', values: 0+100x20}
      - {series: 'warmstart_event_to_list_seconds_bucket{instance="b", le="+Inf"}', values: 0+100x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: [{labels: '{alertname="WarmstartLagging", instance="a"}', value: 1}]}

  - name: a dead letter, for a quarter of an hour
    interval: 1m
    input_series:
      - *up
      - {series: 'warmstart_events_total{instance="a", kind="items", outcome="dead_letter"}', values: 3x19 4x30}
      - {series: 'warmstart_events_total{instance="b", kind="items", outcome="dead_letter"}', values: 0x50}
      - {series: 'warmstart_events_total{instance="b", kind="items", outcome="applied"}', values: 0+9x50}
    promql_expr_test:
      - {expr: *firing, eval_time: 18m, exp_samples: []}
      - {expr: *firing, eval_time: 21m, exp_samples: [{labels: '{alertname="WarmstartDeadLetters", instance="a"}', value: 1}]}
      - {expr: *firing, eval_time: 36m, exp_samples: []}

  - name: a loss and a rebuild that were found before the first scrape
    interval: 1m
    input_series:
      - *up
      - {series: 'warmstart_lost_events_total{instance="a"}', values: 40x70}
      - {series: 'warmstart_redis_rebuilds_total{instance="a"}', values: 1x70}
      - {series: 'warmstart_truncated_logs_total{instance="a"}', values: 1x70}
      - {series: 'warmstart_truncated_logs_total{instance="b"}', values: 0x70}
      - {series: 'warmstart_lost_events_total{instance="b"}', values: 0x70}
      - {series: 'warmstart_redis_rebuilds_total{instance="b"}', values: 0x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="WarmstartEventsLost", instance="a"}', value: 1}
          - {labels: '{alertname="WarmstartRedisRebuilt", instance="a"}', value: 1}
          - {labels: '{alertname="WarmstartLogTruncated", instance="a"}', value: 1}
      - {expr: *firing, eval_time: 65m, exp_samples: []}

  - name: Redis errors that go on, but not a single one
    interval: 1m
    input_series:
      - *up
      - {series: 'warmstart_redis_errors_total{instance="a"}', values: 0+30x10}
      - {series: 'warmstart_redis_errors_total{instance="b"}', values: 0x4 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: [{labels: '{alertname="WarmstartRedisErrors", instance="a"}', value: 1}]}

  - name: a model of eight days beside a refused version, but not one of six
    interval: 1m
    input_series:
      - *up
      - {series: 'warmstart_model_age_seconds{instance="a"}', values: 691200+60x10}
      - {series: 'warmstart_model_refused{instance="a"}', values: 1x10}
      - {series: 'warmstart_model_age_seconds{instance="b"}', values: 518400+60x10}
      - {series: 'warmstart_model_refused{instance="b"}', values: 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="WarmstartStaleModel", instance="a"}', value: 1}
          - {labels: '{alertname="WarmstartModelRefused", instance="a"}', value: 1}

  - name: old lists of recent users, but not idle users' lists of the same age
    interval: 1m
    input_series:
      - *up
      - {series: 'warmstart_list_age_seconds{instance="a", lists="recent_users"}', values: 600x20}
      - {series: 'warmstart_list_age_seconds{instance="b", lists="idle_users"}', values: 600x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="WarmstartOldLists", instance="a"}', value: 1}]}
