package workload;

import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;

/** Every request of this process, found by a private property instead of by JMS ids. */
final class Ledger {
  /** On requests and replies: the key of the request. */
  static final String SEQUENCE = "workloadSequence";

  /** On replies, so that the time also arrives from a responder in another process. */
  static final String REPLIED_AT = "workloadRepliedAt";

  // Keeps these keys apart from those of other workloads on the same broker.
  private final String run = UUID.randomUUID().toString().substring(0, 8);
  private final Map<String, Request> requests = new LinkedHashMap<>();
  private long added;

  /** Returns the request's key. */
  synchronized String add(Request request) {
    String sequence = run + "-" + added++;
    requests.put(sequence, request);
    return sequence;
  }

  synchronized void clear() {
    requests.clear();
  }

  /** Null for a request of another process, or for no key at all. */
  synchronized Request find(String sequence) {
    return requests.get(sequence);
  }

  /** What one caller has sent, in order; with null, what all have. */
  synchronized List<Request> requests(String caller) {
    List<Request> found = new ArrayList<>();
    for (Request request : requests.values()) {
      if (request.isSent() && (caller == null || request.caller.name.equals(caller))) {
        found.add(request);
      }
    }
    return found;
  }
}
