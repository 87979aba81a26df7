package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.UUID;

/** One {@code send} command: a paced run of requests. */
final class Send {
  static final String KEYS =
      "caller queue exchange count rate window timeout ttl correlation size trace background";

  private final Caller caller;
  private final Ledger ledger;
  private final String exchange;
  private final String queue;
  private final Pace pace;
  private final long timeout;
  private final Long ttl;
  private final Command.Choice correlation;
  private final boolean traced;
  private final byte[] body;
  // Keeps these ids apart from those of other sends and other workloads.
  private final String run = UUID.randomUUID().toString().substring(0, 13);

  Send(Command command, Caller caller, Ledger ledger) {
    this.caller = caller;
    this.ledger = ledger;
    exchange = command.text("exchange", "");
    queue = command.text("queue");
    pace = new Pace(command);
    timeout = command.number("timeout", 30_000, 1);
    ttl = command.has("ttl") ? command.number("ttl", 0, 0) : null;
    correlation = command.choice("correlation", "unique", "none", "fixed:TEXT");
    traced = command.choice("trace", "none", "sampled").is("sampled");
    body = "x".repeat(command.integer("size", 256, 0)).getBytes(UTF_8);
  }

  /** Returns how many requests were sent. */
  long run() throws Exception {
    long sent = pace.run(caller.stopped, n -> sendOne(letter(run + "-" + n)));
    caller.link.flush();
    return sent;
  }

  void runInBackground() {
    caller.open.inBackground(this::runUnlessStopped);
  }

  /** Failures are expected once the caller is stopped. */
  private long runUnlessStopped() throws Exception {
    try {
      return run();
    } catch (Exception e) {
      if (caller.isStopped()) {
        return 0;
      }
      throw e;
    }
  }

  private Letter letter(String id) {
    String trace = traced ? Traceparent.sampled() : null;
    return correlation.is("unique")
        ? new Letter("m-" + id, "c-" + id, caller.replyTo(), id, trace, ttl, body)
        : new Letter(null, correlation.argument(), caller.replyTo(), null, trace, ttl, body);
  }

  private void sendOne(Letter letter) throws Exception {
    Request request = new Request(caller, queue, letter, timeout);
    caller.open.opened();
    request.settled.thenRun(pace::settled).thenRun(caller.open::closed);
    ledger.add(request, letter);
    try {
      caller.link.publish(exchange, queue, letter);
    } catch (Exception e) {
      request.settled.complete(false);
      throw e;
    }
  }
}
