package workload;

import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import javax.jms.Connection;
import javax.jms.JMSException;

/** A named party with a connection of its own. */
abstract class Client {
  final String name;
  final Endpoint endpoint;
  final Connection connection;
  private final CountDownLatch stopped = new CountDownLatch(1);

  Client(String name, Endpoint endpoint, Endpoint.Tuning tuning) throws JMSException {
    this.name = name;
    this.endpoint = endpoint;
    this.connection = endpoint.connect(tuning);
  }

  /** Returns once the broker knows of this client's queues and consumers. */
  abstract void attach() throws Exception;

  /** Lets work that must not be cut in two finish, before a clean stop. */
  abstract void finishWork() throws InterruptedException;

  final void stop(boolean abruptly) throws Exception {
    stopped.countDown();
    if (abruptly) {
      endpoint.protocol().dropSocket(connection);
    } else {
      finishWork();
    }
    try {
      connection.close();
    } catch (JMSException e) {
      // A connection that is already dead is as closed as it can be.
    }
  }

  final boolean isStopped() {
    return stopped.getCount() == 0;
  }

  /** Sleeps, and returns false as soon as the client is stopped. */
  final boolean rest(long duration, TimeUnit unit) throws InterruptedException {
    return !stopped.await(duration, unit);
  }

  /** Failures are expected once the client is stopped. */
  final void warn(Exception failure) {
    if (!isStopped()) {
      Failures.warn(name, failure);
    }
  }
}
