package workload;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** Every request of this process, and which of them a reply belongs to. */
final class Ledger {
  /** Where replies go, and whether a caller takes them from there. */
  private record Inbox(String replyTo, boolean consumed) {}

  private final List<Request> requests = new ArrayList<>();
  private final Map<String, Request> bySequence = new HashMap<>();
  private final Map<Inbox, Deque<Request>> unmarked = new HashMap<>();

  synchronized void add(Request request, Letter letter) {
    requests.add(request);
    if (letter.sequence() != null) {
      bySequence.put(letter.sequence(), request);
    } else {
      Inbox inbox = new Inbox(letter.replyTo(), request.caller.consumes);
      unmarked.computeIfAbsent(inbox, key -> new ArrayDeque<>()).add(request);
    }
  }

  /**
   * Notes a reply that a caller has consumed, or else one that a responder has sent. The latter
   * counts only for callers that do not consume.
   */
  synchronized void answer(String sequence, String replyTo, boolean consumed) {
    Request request =
        sequence == null ? takeOldest(new Inbox(replyTo, consumed)) : bySequence.get(sequence);
    if (request != null && request.caller.consumes == consumed) {
      request.answer();
    }
  }

  synchronized void clear() {
    requests.clear();
    // Open requests must still find their replies, or `await` would wait for their timeouts.
    bySequence.values().removeIf(request -> request.settled.isDone());
    unmarked.values().forEach(waiting -> waiting.removeIf(request -> request.settled.isDone()));
  }

  /** What one caller has sent, in order; with null, what all have. */
  synchronized List<Request> requests(String caller) {
    return requests.stream().filter(it -> caller == null || it.caller.name.equals(caller)).toList();
  }

  /** Prefers a request that still waits, so that one lost reply does not make the rest late. */
  private Request takeOldest(Inbox inbox) {
    Deque<Request> waiting = unmarked.getOrDefault(inbox, new ArrayDeque<>());
    Request oldest =
        waiting.stream().filter(it -> !it.settled.isDone()).findFirst().orElse(waiting.peek());
    waiting.remove(oldest);
    return oldest;
  }
}
