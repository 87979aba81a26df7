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
  private final String replyTo;
  private final Requests.Labels labels;
  private String messageId;
  private long sentAt;
  private Long repliedAt;
  private Long receivedAt;

  Request(Caller caller, String queue, String replyTo, Requests.Labels labels) {
    this.caller = caller;
    this.queue = queue;
    this.replyTo = replyTo;
    this.labels = labels;
  }

  synchronized void sending(long timeoutMs) {
    sentAt = System.currentTimeMillis();
    settled.completeOnTimeout(false, timeoutMs, TimeUnit.MILLISECONDS);
  }

  synchronized void sent(String id) {
    messageId = id;
  }

  synchronized boolean isSent() {
    return messageId != null;
  }

  /** A responder has sent a reply. Only the first one sets the time. */
  void replied(long at) {
    synchronized (this) {
      repliedAt = repliedAt == null ? at : Math.min(repliedAt, at);
    }
    if (!caller.consumes) {
      settled.complete(true);
      caller.countReply();
    }
  }

  /** A caller has a reply, which may be before its responder's send has returned. */
  void received(long replySentAt) {
    synchronized (this) {
      if (receivedAt == null) {
        receivedAt = System.currentTimeMillis();
        repliedAt = repliedAt == null ? replySentAt : Math.min(repliedAt, replySentAt);
      }
    }
    settled.complete(true);
  }

  synchronized Fate fate() {
    return Fate.of(settled, answeredAt() != null);
  }

  synchronized Map<String, Object> row() {
    Long answeredAt = answeredAt();
    return Json.object(
        "caller", caller.name,
        "queue", queue,
        "replyTo", replyTo,
        "messageId", messageId,
        "correlationId", labels.correlationId(),
        "traceId", labels.traceId(),
        "parentSpanId", labels.parentSpanId(),
        "sentAt", sentAt,
        "repliedAt", repliedAt,
        "receivedAt", receivedAt,
        "latencyMs", answeredAt == null ? null : answeredAt - sentAt,
        "fate", fate().name());
  }

  private Long answeredAt() {
    return caller.consumes ? receivedAt : repliedAt;
  }
}
