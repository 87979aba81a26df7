package workload;

import java.time.Duration;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.stream.IntStream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.errors.RetriableException;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Where the nodes are, and the settings that clients start from. */
final class Cluster {
  static final String HOST = "127.0.0.1";

  final int nodes;
  private final int port;
  private Admin admin;

  Cluster(int port, int nodes) {
    this.port = port;
    this.nodes = nodes;
  }

  Admin admin() {
    if (admin == null) {
      admin = Admin.create(settings());
    }
    return admin;
  }

  void close() {
    if (admin != null) {
      admin.close(Duration.ZERO);
    }
  }

  Map<String, Object> producer(Object... pairs) {
    Map<String, Object> settings = settings(pairs);
    settings.put("key.serializer", ByteArraySerializer.class);
    settings.put("value.serializer", ByteArraySerializer.class);
    // Leaves the limit on a record's size to the topic.
    settings.put("max.request.size", 32 << 20);
    return settings;
  }

  Map<String, Object> consumer(Object... pairs) {
    Map<String, Object> settings = settings(pairs);
    settings.put("key.deserializer", ByteArrayDeserializer.class);
    settings.put("value.deserializer", ByteArrayDeserializer.class);
    settings.put("auto.offset.reset", "earliest");
    settings.put("isolation.level", "read_committed");
    // Closing waits for the fetch in flight.
    settings.put("fetch.max.wait.ms", 100);
    return settings;
  }

  /** Waits for a condition, through the errors of metadata that is still spreading. */
  static void until(String what, Callable<Boolean> holds) throws Exception {
    long deadline = System.nanoTime() + TimeUnit.SECONDS.toNanos(60);
    Exception last = null;
    while (System.nanoTime() < deadline) {
      try {
        if (holds.call()) {
          return;
        }
      } catch (ExecutionException e) {
        if (!(e.getCause() instanceof RetriableException)) {
          throw e;
        }
        last = e;
      }
      Thread.sleep(20);
    }
    throw new IllegalStateException("gave up waiting for " + what, last);
  }

  private Map<String, Object> settings(Object... pairs) {
    Map<String, Object> settings = Json.object(pairs);
    settings.put(
        "bootstrap.servers",
        IntStream.range(port, port + nodes).mapToObj(it -> HOST + ":" + it).toList());
    settings.put("enable.metrics.push", false);
    return settings;
  }
}
