# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]

tests:
  - name: failures count as a share of all requests, seen or not
    interval: 1m
    input_series:
      - { series: 'brokerscope_flows_total{broker="main",route="orders",state="COMPLETED"}', values: 0+90x20 }
      - { series: 'brokerscope_flows_total{broker="main",route="orders",state="TIMED_OUT"}', values: 0+10x20 }
      - { series: 'brokerscope_flows_total{broker="main",route="orders",state="ORPHANED_REPLY"}', values: 0+50x20 }
      - { series: 'brokerscope_coverage_ratio{broker="main",route="orders"}', values: 1x20 }
      - { series: 'brokerscope_flows_total{broker="main",route="sampled",state="TIMED_OUT"}', values: 0+10x20 }
      - { series: 'brokerscope_coverage_ratio{broker="main",route="sampled"}', values: 0.01x20 }
      - { series: 'brokerscope_flows_total{broker="main",route="blind",state="UNKNOWN"}', values: 0+10x20 }
      - { series: 'brokerscope_coverage_ratio{broker="main",route="blind"}', values: 1x20 }
      - { series: 'brokerscope_flows_total{broker="main",route="tasks",state="COMPLETED"}', values: 0+80x20 }
      - { series: 'brokerscope_flows_total{broker="main",route="tasks",state="ERROR_REPLY"}', values: 0+20x20 }
      - { series: 'brokerscope_coverage_ratio{broker="main",route="tasks"}', values: 1x20 }
    alert_rule_test:
      - eval_time: 10m
        alertname: BrokerscopeRequestsErroring
        exp_alerts:
          - exp_labels: { severity: warning, broker: main, route: tasks }
            exp_annotations: { summary: "At least 20% of the requests to tasks on main are answered with an error. Run `brokerscope why tasks`." }
      - { eval_time: 4m, alertname: BrokerscopeRequestsFailing }
      - eval_time: 10m
        alertname: BrokerscopeRequestsFailing
        exp_alerts:
          - exp_labels: { severity: critical, broker: main, route: orders }
            exp_annotations: { summary: "At least 10% of the requests to orders on main fail. Run `brokerscope why orders`." }

  - name: only a lasting finding alerts
    interval: 1m
    input_series:
      - { series: 'brokerscope_findings{broker="main",kind="STALLED"}', values: 2x20 }
      - { series: 'brokerscope_findings{broker="main",kind="NO_CONSUMER"}', values: 0x10 1x9 }
      - { series: 'brokerscope_findings{broker="main",kind="MEMBER_OFFLINE"}', values: 1x20 }
      - { series: 'brokerscope_findings{broker="main",kind="NO_REPLICA"}', values: 0x10 1x9 }
      - { series: 'brokerscope_findings{broker="main",kind="LEADER_SKEW"}', values: 1x20 }
    alert_rule_test:
      - eval_time: 15m
        alertname: BrokerscopeQueueStuck
        exp_alerts:
          - exp_labels: { severity: warning, broker: main, kind: STALLED }
            exp_annotations: { summary: "Messages wait on main with STALLED. Run `brokerscope queues`." }
      - eval_time: 15m
        alertname: BrokerscopeReplicaMissing
        exp_alerts:
          - exp_labels: { severity: warning, broker: main, kind: MEMBER_OFFLINE }
            exp_annotations: { summary: "A stream or partition on main has MEMBER_OFFLINE. Run `brokerscope topology`." }

  - name: new dead letters alert, also in a new queue, and old ones do not
    interval: 1m
    input_series:
      - { series: 'brokerscope_dead_letters{broker="main",queue="DLQ"}', values: 5x20 8x40 }
      - { series: 'brokerscope_dead_letters{broker="main",queue="orders-dlt"}', values: _x45 1x15 }
      - { series: 'brokerscope_broker_up{broker="main"}', values: 1x60 }
    alert_rule_test:
      - { eval_time: 5m, alertname: BrokerscopeDeadLettersGrowing }
      - { eval_time: 20m, alertname: BrokerscopeDeadLettersGrowing }
      - eval_time: 25m
        alertname: BrokerscopeDeadLettersGrowing
        exp_alerts:
          - exp_labels: { severity: warning, broker: main, queue: DLQ }
            exp_annotations: { summary: "DLQ on main grew by 3 in 15 minutes. Run `brokerscope dlq groups DLQ`." }
      - { eval_time: 40m, alertname: BrokerscopeDeadLettersGrowing }
      - eval_time: 50m
        alertname: BrokerscopeDeadLettersGrowing
        exp_alerts:
          - exp_labels: { severity: warning, broker: main, queue: orders-dlt }
            exp_annotations: { summary: "orders-dlt on main grew by 1 in 15 minutes. Run `brokerscope dlq groups orders-dlt`." }

  - name: an agent that is down alerts, and so does having none
    interval: 1m
    input_series:
      - { series: 'up{job="brokerscope",instance="a"}', values: 1x4 0x5 stale }
    alert_rule_test:
      - { eval_time: 6m, alertname: BrokerscopeDown }
      - eval_time: 9m
        alertname: BrokerscopeDown
        exp_alerts:
          - exp_labels: { severity: critical, job: brokerscope, instance: a }
            exp_annotations: &down { summary: "An agent cannot be scraped. Check that it runs, and the token." }
      - eval_time: 20m
        alertname: BrokerscopeDown
        exp_alerts:
          - exp_labels: { severity: critical, job: brokerscope }
            exp_annotations: *down

  - name: a broker is unreachable once no agent reads it
    interval: 1m
    input_series:
      - { series: 'brokerscope_broker_up{broker="main",instance="a"}', values: 0x20 }
      - { series: 'brokerscope_broker_up{broker="main",instance="b"}', values: 1x10 0x9 }
    alert_rule_test:
      - { eval_time: 10m, alertname: BrokerscopeBrokerUnreachable }
      - eval_time: 15m
        alertname: BrokerscopeBrokerUnreachable
        exp_alerts:
          - exp_labels: { severity: critical, broker: main }
            exp_annotations: { summary: "No agent can read main. Run `brokerscope doctor`." }

  - name: a member that misses another alerts
    interval: 1m
    input_series:
      - { series: 'memberlist_cluster_size{job="brokerscope",instance="a"}', values: 2x20 }
      - { series: 'memberlist_cluster_size{job="brokerscope",instance="b"}', values: 2x10 1x9 }
    alert_rule_test:
      - { eval_time: 10m, alertname: BrokerscopeClusterSplit }
      - eval_time: 18m
        alertname: BrokerscopeClusterSplit
        exp_alerts:
          - exp_labels: { severity: warning, job: brokerscope, instance: b }
            exp_annotations: { summary: "b sees only 1 of the members that run. Run `brokerscope cluster`." }

  - name: spans are stuck only while none leave
    interval: 1m
    input_series:
      - { series: 'brokerscope_spans_waiting{instance="stuck"}', values: 40x20 }
      - { series: 'brokerscope_spans_exported_total{instance="stuck"}', values: 7x20 }
      - { series: 'brokerscope_spans_waiting{instance="busy"}', values: 40x20 }
      - { series: 'brokerscope_spans_exported_total{instance="busy"}', values: 0+100x20 }
      - { series: 'brokerscope_spans_waiting{instance="idle"}', values: 0x20 }
      - { series: 'brokerscope_spans_exported_total{instance="idle"}', values: 7x20 }
    alert_rule_test:
      - eval_time: 15m
        alertname: BrokerscopeSpansStuck
        exp_alerts:
          - exp_labels: { severity: warning, instance: stuck }
            exp_annotations: { summary: "stuck holds 40 spans that the trace store does not take. See its log." }

  - name: a part alerts if it worked and then stopped, and not if it never worked
    interval: 1m
    input_series:
      - { series: 'brokerscope_part_up{broker="main",node="a:5672",part="topology"}', values: 1x10 0x20 }
      - { series: 'brokerscope_part_up{broker="main",node="a:5672",part="notifications"}', values: 0x30 }
    alert_rule_test:
      - { eval_time: 14m, alertname: BrokerscopePartStopped }
      - eval_time: 20m
        alertname: BrokerscopePartStopped
        exp_alerts:
          - exp_labels: { severity: warning, broker: main, node: "a:5672", part: topology }
            exp_annotations: { summary: "The topology of a:5672 on main worked, and has stopped. Run `brokerscope doctor`." }

  - name: spans are late only while they are being sent
    interval: 1m
    input_series:
      - { series: 'brokerscope_spans_waiting_age_seconds{instance="slow"}', values: 1200x30 }
      - { series: 'brokerscope_spans_exported_total{instance="slow"}', values: 0+400x30 }
      - { series: 'brokerscope_spans_waiting_age_seconds{instance="stuck"}', values: 1200x30 }
      - { series: 'brokerscope_spans_exported_total{instance="stuck"}', values: 7x30 }
    alert_rule_test:
      - eval_time: 20m
        alertname: BrokerscopeSpansLate
        exp_alerts:
          - exp_labels: { severity: warning, instance: slow }
            exp_annotations: { summary: "slow sends spans 20m 0s late. Raise `max_successes_per_second`, and Tempo's limit with it." }

  - name: a counter's first event alerts as later ones do
    interval: 1m
    input_series:
      - { series: 'brokerscope_dropped_total{job="brokerscope",instance="a",stage="tap",reason="not_copied"}', values: _x20 3x29 4x10 }
      - { series: 'brokerscope_actor_restarts_total{job="brokerscope",instance="a",actor="store"}', values: _x20 1x29 2x10 }
    alert_rule_test:
      - { eval_time: 5m, alertname: BrokerscopeDropping }
      - eval_time: 25m
        alertname: BrokerscopeDropping
        exp_alerts: &dropping
          - exp_labels: { severity: warning, job: brokerscope, instance: a, stage: tap, reason: not_copied }
            exp_annotations: { summary: "a lost work at the stage tap: not_copied." }
      - { eval_time: 45m, alertname: BrokerscopeDropping }
      - { eval_time: 55m, alertname: BrokerscopeDropping, exp_alerts: *dropping }
      - { eval_time: 5m, alertname: BrokerscopeActorCrashed }
      - eval_time: 25m
        alertname: BrokerscopeActorCrashed
        exp_alerts: &crashed
          - exp_labels: { severity: warning, job: brokerscope, instance: a, actor: store }
            exp_annotations: { summary: "a restarted its store after a crash. See its log." }
      - { eval_time: 45m, alertname: BrokerscopeActorCrashed }
      - { eval_time: 55m, alertname: BrokerscopeActorCrashed, exp_alerts: *crashed }
