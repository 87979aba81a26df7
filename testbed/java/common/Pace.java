package workload;

import java.util.concurrent.CountDownLatch;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;

/** Times the requests of a send by its {@code count}, {@code rate} and {@code window}. */
final class Pace {
  interface Step {
    void send(long number) throws Exception;
  }

  private final long count;
  private final double nanosApart;
  private final Semaphore window;

  Pace(Command command) {
    count = command.number("count", 1, 0);
    nanosApart = command.nanosApart();
    window = new Semaphore(command.integer("window", Integer.MAX_VALUE, 1));
  }

  /** Returns how many were sent, which is fewer if the caller is stopped first. */
  long run(CountDownLatch stopped, Step step) throws Exception {
    long start = System.nanoTime();
    long sent = 0;
    while (sent < count && awaitTurn(stopped, start + (long) (sent * nanosApart))) {
      step.send(sent++);
    }
    return sent;
  }

  /** Makes room in the window. */
  void settled() {
    window.release();
  }

  private boolean awaitTurn(CountDownLatch stopped, long due) throws InterruptedException {
    while (!window.tryAcquire(100, TimeUnit.MILLISECONDS)) {
      if (stopped.getCount() == 0) {
        return false;
      }
    }
    return !stopped.await(due - System.nanoTime(), TimeUnit.NANOSECONDS);
  }
}
