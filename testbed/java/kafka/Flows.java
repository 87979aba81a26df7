package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Map;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicReference;
import org.apache.kafka.clients.producer.Callback;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.springframework.kafka.support.KafkaHeaders;

/** Writes a history of calls that ends now, as Spring would have left it. */
final class Flows {
  static final String KEYS = "request reply count drop-every spacing-us latency size";

  private final String requests;
  private final String replies;
  private final long count;
  private final long dropEvery;
  private final long spacingMicros;
  private final long latency;
  private final byte[] body;

  Flows(Command command) {
    requests = command.text("request");
    replies = command.text("reply");
    count = command.number("count", 1, 1);
    dropEvery = command.number("drop-every", Long.MAX_VALUE, 1);
    spacingMicros = command.number("spacing-us", 1000, 0);
    latency = command.number("latency", 5, 0);
    body = "x".repeat(command.integer("size", 64, 0)).getBytes(UTF_8);
  }

  Map<String, Object> write(Cluster cluster) throws Exception {
    long span = (count - 1) * spacingMicros / 1000 + latency;
    long first = System.currentTimeMillis() - span;
    AtomicReference<Exception> failure = new AtomicReference<>();
    Callback check = (written, error) -> failure.compareAndSet(null, error);
    var settings = cluster.producer("batch.size", 256 << 10, "linger.ms", 50);
    try (var producer = new KafkaProducer<byte[], byte[]>(settings)) {
      int requestPartitions = producer.partitionsFor(requests).size();
      int replyPartitions = producer.partitionsFor(replies).size();
      for (long n = 0; n < count && failure.get() == null; n++) {
        long at = first + n * spacingMicros / 1000;
        byte[] id = new byte[16];
        ThreadLocalRandom.current().nextBytes(id);
        var request = record(requests, n % requestPartitions, at, id);
        request.headers().add(KafkaHeaders.REPLY_TOPIC, replies.getBytes(UTF_8));
        producer.send(request, check);
        if ((n + 1) % dropEvery != 0) {
          producer.send(record(replies, n % replyPartitions, at + latency, id), check);
        }
      }
    }
    if (failure.get() != null) {
      throw failure.get();
    }
    return Json.object(
        "requests", count, "replies", count - count / dropEvery, "from", first, "to", first + span);
  }

  private ProducerRecord<byte[], byte[]> record(String topic, long partition, long at, byte[] id) {
    var record = new ProducerRecord<byte[], byte[]>(topic, (int) partition, at, null, body);
    record.headers().add(KafkaHeaders.CORRELATION_ID, id);
    return record;
  }
}
