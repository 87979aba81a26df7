package workload;

import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;

/** How a request has ended, as its caller sees it. */
enum Fate {
  PENDING,
  ANSWERED,
  LATE,
  UNANSWERED;

  /** {@code settled} becomes true at a reply in time, and false at the timeout. */
  static Fate of(CompletableFuture<Boolean> settled, boolean hasReply) {
    if (!settled.isDone()) {
      return PENDING;
    }
    if (settled.join()) {
      return ANSWERED;
    }
    return hasReply ? LATE : UNANSWERED;
  }

  static Map<String, Object> count(List<Fate> fates) {
    Map<String, Object> counts = Json.object();
    for (Fate fate : values()) {
      counts.put(fate.name(), fates.stream().filter(fate::equals).count());
    }
    return counts;
  }
}
