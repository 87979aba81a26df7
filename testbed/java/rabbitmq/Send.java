package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.HexFormat;
import java.util.UUID;
import java.util.concurrent.Semaphore;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;

/** One {@code send} command: a paced run of requests. */
final class Send {
  static final String KEYS =
      "caller queue exchange count rate window timeout ttl correlation size trace background";

  private final Caller caller;
  private final Ledger ledger;
  private final String exchange;
  private final String queue;
  private final long count;
  private final double nanosApart;
  private final Semaphore window;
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
    count = command.number("count", 1, 0);
    nanosApart = command.nanosApart();
    window = new Semaphore(command.integer("window", Integer.MAX_VALUE, 1));
    timeout = command.number("timeout", 30_000, 1);
    ttl = command.has("ttl") ? command.number("ttl", 0, 0) : null;
    correlation = command.choice("correlation", "unique", "none", "fixed:TEXT");
    traced = command.choice("trace", "none", "sampled").is("sampled");
    body = "x".repeat(command.integer("size", 256, 0)).getBytes(UTF_8);
  }

  /** Returns how many requests were sent. */
  long run() throws Exception {
    long start = System.nanoTime();
    long sent = 0;
    while (sent < count && awaitTurn(start + (long) (sent * nanosApart))) {
      sendOne(letter(run + "-" + sent++));
    }
    caller.link.flush();
    return sent;
  }

  void runInBackground() {
    caller.opened();
    new Thread(() -> caller.attempt(this::runAndReport)).start();
  }

  private void runAndReport() throws Exception {
    try {
      run();
    } catch (Exception e) {
      caller.failed(e);
      throw e;
    } finally {
      caller.closed();
    }
  }

  /** False if the caller is stopped first. */
  private boolean awaitTurn(long due) throws InterruptedException {
    while (!window.tryAcquire(100, TimeUnit.MILLISECONDS)) {
      if (caller.isStopped()) {
        return false;
      }
    }
    return caller.rest(due - System.nanoTime(), TimeUnit.NANOSECONDS);
  }

  private Letter letter(String id) {
    String trace = traced ? "00-" + randomHex() + randomHex() + "-" + randomHex() + "-01" : null;
    return correlation.is("unique")
        ? new Letter("m-" + id, "c-" + id, caller.replyTo(), id, trace, ttl, body)
        : new Letter(null, correlation.argument(), caller.replyTo(), null, trace, ttl, body);
  }

  private void sendOne(Letter letter) throws Exception {
    Request request = new Request(caller, queue, letter, timeout);
    caller.opened();
    request.settled.thenRun(window::release).thenRun(caller::closed);
    ledger.add(request, letter);
    try {
      caller.link.publish(exchange, queue, letter);
    } catch (Exception e) {
      request.settled.complete(false);
      throw e;
    }
  }

  private static String randomHex() {
    return HexFormat.of().toHexDigits(ThreadLocalRandom.current().nextLong());
  }
}
