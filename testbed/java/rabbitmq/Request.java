package workload;

import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;

/** What really happened to one request. */
final class Request {
  final Caller caller;

  /** True if the reply came in time, false at the timeout. */
  final CompletableFuture<Boolean> settled = new CompletableFuture<>();

  private final String queue;
  private final Letter letter;
  private final long sentAt = System.currentTimeMillis();
  private volatile Long answeredAt;

  Request(Caller caller, String queue, Letter letter, long timeoutMs) {
    this.caller = caller;
    this.queue = queue;
    this.letter = letter;
    settled.completeOnTimeout(false, timeoutMs, TimeUnit.MILLISECONDS);
  }

  void answer() {
    if (answeredAt == null) {
      answeredAt = System.currentTimeMillis();
    }
    settled.complete(true);
  }

  Fate fate() {
    return Fate.of(settled, answeredAt != null);
  }

  Map<String, Object> row() {
    String[] trace = letter.traceparent() == null ? new String[4] : letter.traceparent().split("-");
    return Json.object(
        "caller", caller.name,
        "queue", queue,
        "replyTo", letter.replyTo(),
        "messageId", letter.messageId(),
        "correlationId", letter.correlationId(),
        "traceId", trace[1],
        "parentSpanId", trace[2],
        "sentAt", sentAt,
        "fate", fate().name(),
        "latencyMs", answeredAt == null ? null : answeredAt - sentAt);
  }
}
