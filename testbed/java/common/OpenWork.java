package workload;

import java.util.concurrent.Callable;
import java.util.concurrent.TimeUnit;

/** Counts a caller's requests that are not settled, and its sends that are running. */
final class OpenWork {
  private long open;
  private Throwable failure;

  synchronized void opened() {
    open++;
  }

  synchronized void closed() {
    if (--open == 0) {
      notifyAll();
    }
  }

  /** Keeps the failure of a background send for the next {@code await}. */
  synchronized void failed(Throwable cause) {
    failure = cause;
    notifyAll();
  }

  /** Runs a send that no command waits for. */
  void inBackground(Callable<?> send) {
    opened();
    new Thread(
            () -> {
              try {
                send.call();
              } catch (Exception e) {
                failed(e);
                Failures.warn("a background send", e);
              } finally {
                closed();
              }
            })
        .start();
  }

  synchronized void await(long withinMs) throws InterruptedException {
    long deadline = System.nanoTime() + TimeUnit.MILLISECONDS.toNanos(withinMs);
    while (failure == null && open > 0) {
      long left = deadline - System.nanoTime();
      if (left <= 0) {
        throw new IllegalStateException(
            "after %d ms: %d requests or sends are open".formatted(withinMs, open));
      }
      TimeUnit.NANOSECONDS.timedWait(this, left);
    }
    Throwable cause = failure;
    failure = null;
    if (cause != null) {
      throw new IllegalStateException("a background send failed", cause);
    }
  }
}
