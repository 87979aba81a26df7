package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.time.Duration;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.utils.Utils;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.DeadLetterPublishingRecoverer;

/** Numbered records, each with a key of its own. */
final class NumberedMessages extends Numbered {
  private final Cluster cluster;
  private final Topics topics;
  private final DefaultKafkaProducerFactory<byte[], byte[]> producers;

  NumberedMessages(Cluster cluster, Topics topics) {
    this.cluster = cluster;
    this.topics = topics;
    producers = new DefaultKafkaProducerFactory<>(cluster.producer("linger.ms", 0));
  }

  @Override
  void put(Command command) throws Exception {
    command.allowing("topic from count padding colour keys-from tombstones failed-on");
    String topic = command.text("topic");
    int partitions = topics.describe(topic).size();
    int from = command.integer("from", 0, 0);
    int keysFrom = command.integer("keys-from", from, 0);
    // A producer that outlived the topic's deletion or growth would know it as it was.
    producers.reset();
    Producer<byte[], byte[]> producer = producers.createProducer();
    List<Future<?>> sent = new ArrayList<>();
    for (int number : numbers(command)) {
      byte[] key = bytes("key-" + (keysFrom + number - from));
      byte[] value = command.flag("tombstones", false) ? null : bytes(body(command, number));
      var record = new ProducerRecord<>(topic, partitionOf(key, partitions), key, value);
      record.headers().add("colour", bytes(command.text("colour", "none")));
      if (command.has("failed-on")) {
        record.headers().add("kafka_dlt-original-topic", bytes(command.text("failed-on")));
        record.headers().add("kafka_dlt-original-partition", new byte[4]);
        record.headers().add("kafka_dlt-exception-fqcn", bytes("java.io.IOException"));
      }
      sent.add(producer.send(record));
    }
    for (Future<?> written : sent) {
      written.get();
    }
  }

  @Override
  List<Map<String, Object>> list(List<String> queues) throws Exception {
    List<TopicPartition> partitions = new ArrayList<>();
    Map<String, Integer> widths = new HashMap<>();
    for (String topic : queues) {
      List<TopicPartition> own = topics.partitions(topic);
      partitions.addAll(own);
      widths.put(topic, own.size());
    }
    List<Map<String, Object>> rows = new ArrayList<>();
    for (ConsumerRecord<byte[], byte[]> record : Read.records(cluster, partitions)) {
      if (record.value() != null) {
        rows.add(describe(record, widths.get(record.topic())));
      }
    }
    return rows;
  }

  @Override
  Reader open(Command command, int prefetch) throws Exception {
    return new GroupReader(command);
  }

  @Override
  void close() {
    super.close();
    producers.destroy();
  }

  private static Map<String, Object> describe(ConsumerRecord<byte[], byte[]> record, int width) {
    String place = record.partition() + ":" + record.offset();
    String body = record.value() == null ? null : new String(record.value(), UTF_8);
    Map<String, Object> row = row(record.topic(), body, place);
    byte[] key = record.key();
    row.put("placedByKey", key != null && partitionOf(key, width) == record.partition());
    return row;
  }

  /** As the Java client places a key. */
  private static int partitionOf(byte[] key, int partitions) {
    return Utils.toPositive(Utils.murmur2(key)) % partitions;
  }

  private static byte[] bytes(Object text) {
    return text.toString().getBytes(UTF_8);
  }

  /** The one member of a group, which starts at the topic's end. */
  private final class GroupReader implements Reader {
    private final KafkaConsumer<byte[], byte[]> consumer;
    private final String deadLetterTopic;
    private final Command.Choice framework;
    private final Deque<ConsumerRecord<byte[], byte[]>> fetched = new ArrayDeque<>();
    private final Map<TopicPartition, OffsetAndMetadata> handled = new HashMap<>();
    private ConsumerRecord<byte[], byte[]> last;

    GroupReader(Command command) throws Exception {
      String topic = command.text("queue");
      deadLetterTopic = command.text("dead-letter");
      framework = command.choice("framework", "spring", "connect", "eventsource");
      consumer =
          new KafkaConsumer<>(
              cluster.consumer("group.id", topic + ".workers", "enable.auto.commit", false));
      consumer.subscribe(List.of(topic));
      Cluster.until(
          "the partitions of " + topic,
          () -> {
            consumer.poll(Duration.ofMillis(20));
            return !consumer.assignment().isEmpty();
          });
      consumer.seekToEnd(consumer.assignment());
      consumer.assignment().forEach(consumer::position);
      consumer.commitSync();
    }

    @Override
    public Map<String, Object> next() {
      if (fetched.isEmpty()) {
        if (!handled.isEmpty()) {
          consumer.commitSync(handled);
          handled.clear();
        }
        consumer.poll(Duration.ofMillis(200)).forEach(fetched::add);
      }
      last = fetched.poll();
      return last == null ? null : describe(last, consumer.assignment().size());
    }

    @Override
    public void accept() {
      var partition = new TopicPartition(last.topic(), last.partition());
      handled.put(partition, new OffsetAndMetadata(last.offset() + 1));
    }

    @Override
    public void fail() throws Exception {
      if (framework.is("spring")) {
        var anyPartition = new TopicPartition(deadLetterTopic, -1);
        var failure = new IllegalStateException("cannot handle it");
        new DeadLetterPublishingRecoverer(new KafkaTemplate<>(producers), (it, why) -> anyPartition)
            .accept(last, failure);
      } else {
        producers.createProducer().send(imitatedDeadLetter()).get();
      }
      accept();
    }

    @Override
    public boolean isDrained() {
      Map<TopicPartition, Long> ends = consumer.endOffsets(consumer.assignment());
      return ends.keySet().stream().allMatch(it -> consumer.position(it) >= ends.get(it));
    }

    @Override
    public void close() {
      consumer.close();
    }

    private ProducerRecord<byte[], byte[]> imitatedDeadLetter() {
      var record = new ProducerRecord<>(deadLetterTopic, last.key(), last.value());
      last.headers().forEach(record.headers()::add);
      boolean isConnect = framework.is("connect");
      String prefix = isConnect ? "__connect.errors." : "dlq_original_";
      record.headers().add(prefix + "topic", bytes(last.topic()));
      record.headers().add(prefix + "partition", bytes(last.partition()));
      record.headers().add(prefix + "offset", bytes(last.offset()));
      String cause = isConnect ? "__connect.errors.exception.class.name" : "dlq_error_type";
      record.headers().add(cause, bytes("DataException"));
      return record;
    }
  }
}
