package workload;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.NANOSECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import com.rabbitmq.client.Channel;
import java.util.Map;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicLong;

/** One {@code flood} command: as much transient traffic as one queue carries. */
final class Flood {
  private static final int BACKLOG = 2000;

  private final String queue;
  private final long nanos;
  private final double nanosApart;
  private final byte[] body;
  private final Semaphore room = new Semaphore(BACKLOG);
  private final AtomicLong received = new AtomicLong();

  Flood(Command command) {
    Command.require(command.has("seconds"), "flood needs seconds=");
    queue = command.text("queue");
    nanos = SECONDS.toNanos(command.number("seconds", 0, 1));
    nanosApart = command.nanosApart();
    body = new byte[command.integer("size", 256, 0)];
  }

  Map<String, Object> run(Endpoint endpoint) throws Exception {
    return endpoint.onChannel(
        consumer -> {
          consumer.basicConsume(
              queue,
              true,
              (tag, delivery) -> {
                received.incrementAndGet();
                room.release();
              },
              tag -> {});
          return endpoint.onChannel(this::publish);
        });
  }

  private Map<String, Object> publish(Channel channel) throws Exception {
    long start = System.nanoTime();
    long sent = 0;
    while (System.nanoTime() - start < nanos) {
      if (room.tryAcquire(100, MILLISECONDS)) {
        NANOSECONDS.sleep(start + (long) (sent++ * nanosApart) - System.nanoTime());
        channel.basicPublish("", queue, null, body);
      }
    }
    // The backlog is part of the run, and the next run finds the queue empty.
    room.tryAcquire(BACKLOG, 10, SECONDS);
    return Json.object("received", received.get(), "seconds", (System.nanoTime() - start) / 1e9);
  }
}
