package workload;

import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.ReentrantLock;

/** A caller or a responder, with a connection of its own. */
abstract class Party implements Roster.Member {
  final String name;
  final CountDownLatch stopped = new CountDownLatch(1);
  private final Command command;
  private final Endpoint endpoint;
  private final ReentrantLock receiving = new ReentrantLock();
  Link link;

  Party(Command command, Endpoint endpoint) {
    name = command.text("name");
    this.command = command;
    this.endpoint = endpoint;
  }

  abstract void listen() throws Exception;

  abstract void receive(Link.Delivery delivery) throws Exception;

  @Override
  public final void attach() throws Exception {
    link = Link.open(command, endpoint);
    listen();
  }

  @Override
  public final void stop(boolean abruptly) throws Exception {
    stopped.countDown();
    if (link == null) {
      return;
    }
    if (abruptly) {
      link.drop();
    }
    // Waits for the delivery in hand, so that a clean stop never parts a reply from its ack.
    receiving.lock();
    receiving.unlock();
    link.close();
  }

  final void consume(String queue, int prefetch) throws Exception {
    link.consume(
        queue,
        prefetch,
        delivery -> {
          receiving.lock();
          try {
            attempt(() -> receive(delivery));
          } finally {
            receiving.unlock();
          }
        });
  }

  /** For work that no command waits for. Failures are expected once the party is stopped. */
  final void attempt(Link.Action action) {
    try {
      if (!isStopped()) {
        action.run();
      }
    } catch (Exception e) {
      if (!isStopped()) {
        Failures.warn(name, e);
      }
    }
  }

  final boolean isStopped() {
    return stopped.getCount() == 0;
  }

  /** Sleeps, and returns false as soon as the party is stopped. */
  final boolean rest(long duration, TimeUnit unit) throws InterruptedException {
    return !stopped.await(duration, unit);
  }
}
