# For Tempo 2.8, in one process. Tempo 3 has no `compactor`, `local_blocks` or `traces_storage`.
server:
  http_listen_port: 3200

distributor:
  receivers:
    otlp:
      protocols:
        http:
          endpoint: 0.0.0.0:4318

storage:
  trace:
    backend: local
    local:
      path: /var/tempo/blocks
    wal:
      path: /var/tempo/wal

compactor:
  compaction:
    block_retention: 24h

metrics_generator:
  # A failure's span ends at its deadline, but is sent only once there is proof.
  metrics_ingestion_time_range_slack: 2m
  processor:
    service_graphs:
      span_multiplier_key: brokerscope.sampling.ratio
    span_metrics:
      span_multiplier_key: brokerscope.sampling.ratio
    local_blocks:
      # TraceQL's metrics would otherwise leave out a request that has a parent.
      filter_server_spans: false
      flush_to_storage: true
  storage:
    path: /var/tempo/generator/wal
    remote_write:
      - url: http://prometheus:9090/api/v1/write
  traces_storage:
    path: /var/tempo/generator/traces

overrides:
  defaults:
    ingestion:
      # Past this Tempo discards traces, and still answers 200. brokerscope takes up to 20 times its
      # `max_successes_per_second`, so 8,000 by default. The rest is for the other senders.
      max_traces_per_user: 50000
    metrics_generator:
      processors: [service-graphs, span-metrics, local-blocks]

usage_report:
  reporting_enabled: false
