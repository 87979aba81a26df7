package workload;

import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.clients.producer.RecordMetadata;

/** What really happened to one request. */
final class Request {
  final Caller caller;

  /** True if the reply came in time, false at the timeout. */
  final CompletableFuture<Boolean> settled = new CompletableFuture<>();

  final long sentAt = System.currentTimeMillis();
  final String topic;
  final String traceparent;
  final long timeoutMs;
  String correlationId;
  private RecordMetadata written;
  private Long repliedAt;
  private Long receivedAt;

  Request(Caller caller, String topic, String traceparent, long timeoutMs) {
    this.caller = caller;
    this.topic = topic;
    this.traceparent = traceparent;
    this.timeoutMs = timeoutMs;
    settled.completeOnTimeout(false, timeoutMs, TimeUnit.MILLISECONDS);
  }

  synchronized void written(RecordMetadata where) {
    written = where;
  }

  synchronized void answer(long timestamp) {
    if (repliedAt == null) {
      repliedAt = timestamp;
      receivedAt = System.currentTimeMillis();
    }
    settled.complete(true);
  }

  synchronized Fate fate() {
    return Fate.of(settled, repliedAt != null);
  }

  synchronized Map<String, Object> row() {
    String[] trace = traceparent == null ? new String[4] : traceparent.split("-");
    return Json.object(
        "caller", caller.name,
        "queue", topic,
        "replyTo", caller.replyTopic,
        "messageId", written == null ? null : written.partition() + ":" + written.offset(),
        "partition", written == null ? null : written.partition(),
        "offset", written == null ? null : written.offset(),
        "correlationId", correlationId,
        "traceId", trace[1],
        "parentSpanId", trace[2],
        "sentAt", sentAt,
        "repliedAt", repliedAt,
        "receivedAt", receivedAt,
        "latencyMs", receivedAt == null ? null : receivedAt - sentAt,
        "fate", fate().name());
  }
}
