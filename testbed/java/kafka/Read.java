package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Comparator;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.header.Header;

/** Shows the committed records of a topic, without a group. */
final class Read {
  private Read() {}

  static Map<String, Object> all(Cluster cluster, List<TopicPartition> partitions)
      throws Exception {
    return Json.object("records", records(cluster, partitions).stream().map(Read::row).toList());
  }

  static List<ConsumerRecord<byte[], byte[]>> records(
      Cluster cluster, List<TopicPartition> partitions) throws Exception {
    List<ConsumerRecord<byte[], byte[]>> records = new ArrayList<>();
    try (var consumer = new KafkaConsumer<byte[], byte[]>(cluster.consumer())) {
      consumer.assign(partitions);
      Map<TopicPartition, Long> ends = consumer.endOffsets(partitions);
      Cluster.until(
          "the end of the topic",
          () -> {
            consumer.poll(Duration.ofMillis(50)).forEach(records::add);
            return partitions.stream().allMatch(it -> consumer.position(it) >= ends.get(it));
          });
    }
    // The sort is stable, so offsets stay in order.
    records.sort(Comparator.comparingInt(ConsumerRecord::partition));
    return records;
  }

  private static Map<String, Object> row(ConsumerRecord<byte[], byte[]> record) {
    return Json.object(
        "partition", record.partition(),
        "offset", record.offset(),
        "timestamp", record.timestamp(),
        "key", text(record.key()),
        "keyHex", hex(record.key()),
        "value", text(record.value()),
        "valueHex", hex(record.value()),
        "headers", Arrays.stream(record.headers().toArray()).map(Read::row).toList());
  }

  private static Map<String, Object> row(Header header) {
    return Json.object(
        "name", header.key(), "value", text(header.value()), "hex", hex(header.value()));
  }

  private static String text(byte[] bytes) {
    return bytes == null ? null : new String(bytes, UTF_8);
  }

  private static String hex(byte[] bytes) {
    return bytes == null ? null : HexFormat.of().formatHex(bytes);
  }
}
