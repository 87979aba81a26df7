package workload;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** Every request of this process, and which of them a reply belongs to. */
final class Ledger {
  private final List<Request> requests = new ArrayList<>();
  private final Map<String, Request> byCorrelation = new HashMap<>();

  synchronized void add(Request request) {
    requests.add(request);
    byCorrelation.put(request.correlationId, request);
  }

  /** Callers that share a reply topic also see each other's replies, which do not count. */
  synchronized void answer(Caller caller, String correlationId, long repliedAt) {
    Request request = byCorrelation.get(correlationId);
    if (request != null && request.caller == caller) {
      request.answer(repliedAt);
    }
  }

  synchronized void clear() {
    requests.clear();
    // Open requests must still find their replies, or `await` would wait for their timeouts.
    byCorrelation.values().removeIf(request -> request.settled.isDone());
  }

  /** What one caller has sent, in order; with null, what all have. */
  synchronized List<Request> requests(String caller) {
    return requests.stream().filter(it -> caller == null || it.caller.name.equals(caller)).toList();
  }
}
