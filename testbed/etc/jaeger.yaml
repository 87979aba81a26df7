receivers:
  otlp:
    protocols:
      grpc: {endpoint: "127.0.0.1:${env:OTLP_GRPC}"}
      http: {endpoint: "127.0.0.1:${env:OTLP_HTTP}"}
exporters:
  jaeger_storage_exporter: {trace_storage: mem}
extensions:
  jaeger_storage:
    backends:
      mem: {memory: {max_traces: 100000}}
  jaeger_query:
    storage: {traces: mem}
    # Otherwise Jaeger exports spans of its own to the default OTLP port.
    enable_tracing: false
    grpc: {endpoint: "127.0.0.1:${env:QUERY_GRPC}"}
    http: {endpoint: "127.0.0.1:${env:QUERY_HTTP}"}
service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    # No batch processor, so a span can be read as soon as its export returns.
    traces: {receivers: [otlp], exporters: [jaeger_storage_exporter]}
  telemetry: {metrics: {level: none}}
