package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.concurrent.CompletableFuture;

/** One {@code send} command: a paced run of requests. */
final class Send {
  static final String KEYS = "caller queue count rate window timeout size trace background";

  private final Caller caller;
  private final String topic;
  private final Pace pace;
  private final long timeout;
  private final boolean traced;
  private final byte[] body;
  private CompletableFuture<?> allWritten = CompletableFuture.completedFuture(null);

  Send(Command command, Caller caller) {
    this.caller = caller;
    topic = command.text("queue");
    pace = new Pace(command);
    timeout = command.number("timeout", 30_000, 1);
    traced = command.choice("trace", "none", "sampled").is("sampled");
    body = "x".repeat(command.integer("size", 256, 0)).getBytes(UTF_8);
  }

  /** Returns how many requests were sent, once the broker has them all. */
  long run() throws Exception {
    try {
      long sent = pace.run(caller.stopped, n -> sendOne());
      allWritten.get();
      return sent;
    } catch (Exception e) {
      // Failures are expected once the caller is stopped.
      if (caller.stopped.getCount() == 0) {
        return 0;
      }
      throw e;
    }
  }

  private void sendOne() {
    // The first lookup may create the topic, which should not count against the timeout.
    int partition = caller.nextPartition(topic);
    Request request = new Request(caller, topic, traced ? Traceparent.sampled() : null, timeout);
    caller.open.opened();
    request.settled.thenRun(pace::settled).thenRun(caller.open::closed);
    allWritten = CompletableFuture.allOf(caller.call(request, partition, body), allWritten);
  }
}
