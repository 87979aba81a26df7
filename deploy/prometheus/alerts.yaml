# These expect the agents of one cluster, or lone agents, to be scraped as the job "brokerscope".
groups:
  - name: brokerscope-traffic
    rules:
      # Sampling sees mostly the requests that fail. Multiplying by coverage gives their share of all.
      - alert: BrokerscopeRequestsFailing
        expr: |
          sum by (broker, route) (rate(brokerscope_flows_total{state=~"LATE_REPLY|DEAD_LETTERED|ORPHANED|RESPONDER_DROPPED|TIMED_OUT"}[5m]))
            / sum by (broker, route) (rate(brokerscope_flows_total{state!="ORPHANED_REPLY"}[5m]))
            * max by (broker, route) (brokerscope_coverage_ratio)
            > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: At least {{ $value | humanizePercentage }} of the requests to {{ $labels.route }} on {{ $labels.broker }} fail. Run `brokerscope why {{ $labels.route }}`.

      # Some services answer with errors as a matter of course, so these have an alert of their own.
      - alert: BrokerscopeRequestsErroring
        expr: |
          sum by (broker, route) (rate(brokerscope_flows_total{state="ERROR_REPLY"}[5m]))
            / sum by (broker, route) (rate(brokerscope_flows_total{state!="ORPHANED_REPLY"}[5m]))
            * max by (broker, route) (brokerscope_coverage_ratio)
            > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: At least {{ $value | humanizePercentage }} of the requests to {{ $labels.route }} on {{ $labels.broker }} are answered with an error. Run `brokerscope why {{ $labels.route }}`.

      - alert: BrokerscopeQueueStuck
        expr: sum by (broker, kind) (brokerscope_findings{kind=~"NO_CONSUMER|STALLED|BACKLOG_GROWING|REDELIVERY_LOOP"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Messages wait on {{ $labels.broker }} with {{ $labels.kind }}. Run `brokerscope queues`.

      - alert: BrokerscopeReplicaMissing
        expr: sum by (broker, kind) (brokerscope_findings{kind=~"NO_REPLICA|MEMBER_OFFLINE"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A stream or partition on {{ $labels.broker }} has {{ $labels.kind }}. Run `brokerscope topology`.

      # A queue may be made by its first dead letter, so one that is new on a known broker held none.
      - alert: BrokerscopeDeadLettersGrowing
        expr: |
          sum by (broker, queue) (brokerscope_dead_letters) - (
            sum by (broker, queue) (brokerscope_dead_letters offset 15m)
              or 0 * sum by (broker, queue) (brokerscope_dead_letters) and on (broker) brokerscope_broker_up offset 15m == 1
          ) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.queue }} on {{ $labels.broker }} grew by {{ $value }} in 15 minutes. Run `brokerscope dlq groups {{ $labels.queue }}`.'

  - name: brokerscope-agent
    rules:
      - alert: BrokerscopeDown
        expr: up{job="brokerscope"} == 0 or absent(up{job="brokerscope"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: An agent cannot be scraped. Check that it runs, and the token.

      - alert: BrokerscopeBrokerUnreachable
        expr: max by (broker) (brokerscope_broker_up) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No agent can read {{ $labels.broker }}. Run `brokerscope doctor`.

      # A part that has never worked is a matter of set-up, which `brokerscope doctor` reports.
      - alert: BrokerscopePartStopped
        expr: brokerscope_part_up == 0 and max_over_time(brokerscope_part_up[7d]) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.part }} of {{ $labels.node }} on {{ $labels.broker }} worked, and has stopped. Run `brokerscope doctor`.

      - alert: BrokerscopeClusterSplit
        expr: memberlist_cluster_size{job="brokerscope"} < on (job) group_left count by (job) (memberlist_cluster_size{job="brokerscope"})
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.instance }} sees only {{ $value }} of the members that run. Run `brokerscope cluster`.'

      - alert: BrokerscopeSpansStuck
        expr: brokerscope_spans_waiting > 0 and rate(brokerscope_spans_exported_total[5m]) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.instance }} holds {{ $value }} spans that the trace store does not take. See its log.'

      - alert: BrokerscopeSpansLate
        expr: brokerscope_spans_waiting_age_seconds > 900 and rate(brokerscope_spans_exported_total[5m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.instance }} sends spans {{ $value | humanizeDuration }} late. Raise `max_successes_per_second`, and Tempo''s limit with it.'

      # These counters appear with their first event, which increase() misses. So a new series counts too.
      - alert: BrokerscopeDropping
        expr: |
          increase(brokerscope_dropped_total[15m]) > 0
            or (brokerscope_dropped_total unless brokerscope_dropped_total offset 15m)
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.instance }} lost work at the stage {{ $labels.stage }}: {{ $labels.reason }}.'

      - alert: BrokerscopeActorCrashed
        expr: |
          increase(brokerscope_actor_restarts_total[15m]) > 0
            or (brokerscope_actor_restarts_total unless brokerscope_actor_restarts_total offset 15m)
        labels: { severity: warning }
        annotations:
          summary: '{{ $labels.instance }} restarted its {{ $labels.actor }} after a crash. See its log.'
