package workload;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.Future;
import java.util.stream.LongStream;
import org.apache.kafka.clients.admin.TransactionState;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.Producer;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartitionInfo;

/** Writes plain records, and keeps the transactions that are open. */
final class Produce {
  static final String KEYS =
      "topic partition count from key value size timestamp compression headers transaction";

  private final Cluster cluster;
  private final Topics topics;
  private final Map<String, Producer<byte[], byte[]>> transactions = new HashMap<>();
  // Keeps these transactions apart from those of other workloads.
  private final String run = UUID.randomUUID() + "-";

  Produce(Cluster cluster, Topics topics) {
    this.cluster = cluster;
    this.topics = topics;
  }

  Map<String, Object> run(Command command) throws Exception {
    if (!Draft.of(command, 0).hasTextNames()) {
      return writeRaw(command);
    }
    String compression =
        command.choice("compression", "none", "gzip", "snappy", "lz4", "zstd").kind();
    Map<String, Object> settings = cluster.producer("compression.type", compression);
    if (command.has("transaction")) {
      String name = command.text("transaction");
      return write(command, transactions.computeIfAbsent(name, it -> begin(name, settings)));
    }
    try (var producer = new KafkaProducer<byte[], byte[]>(settings)) {
      return write(command, producer);
    }
  }

  Map<String, Object> end(String name, boolean commit) throws Exception {
    Command.require(transactions.containsKey(name), "no transaction is open as " + name);
    try (var producer = transactions.remove(name)) {
      if (commit) {
        producer.commitTransaction();
      } else {
        producer.abortTransaction();
      }
    }
    // The coordinator answers before it has written the markers.
    String id = run + name;
    Cluster.until(
        "the markers of " + name,
        () -> {
          var state = cluster.admin().describeTransactions(List.of(id)).all().get().get(id).state();
          return state != TransactionState.PREPARE_COMMIT
              && state != TransactionState.PREPARE_ABORT;
        });
    return Map.of();
  }

  /** Closing alone would leave open transactions to their timeout. */
  void close() {
    for (String name : List.copyOf(transactions.keySet())) {
      try {
        end(name, false);
      } catch (Exception e) {
        Failures.warn(name, e);
      }
    }
  }

  private Producer<byte[], byte[]> begin(String name, Map<String, Object> settings) {
    settings.put("transactional.id", run + name);
    settings.put("transaction.timeout.ms", 900_000);
    var producer = new KafkaProducer<byte[], byte[]>(settings);
    producer.initTransactions();
    producer.beginTransaction();
    return producer;
  }

  private Map<String, Object> write(Command command, Producer<byte[], byte[]> producer)
      throws Exception {
    String topic = command.text("topic");
    int partitions = producer.partitionsFor(topic).size();
    List<Future<RecordMetadata>> sent = new ArrayList<>();
    for (long n : numbers(command)) {
      int partition = partition(command, n, partitions);
      sent.add(producer.send(Draft.of(command, n).record(topic, partition)));
    }
    producer.flush();
    List<Object> rows = new ArrayList<>();
    for (Future<RecordMetadata> written : sent) {
      rows.add(row(written.get().partition(), written.get().offset()));
    }
    return Json.object("records", rows);
  }

  private Map<String, Object> writeRaw(Command command) throws Exception {
    Command.require(
        !command.has("transaction") && !command.has("compression"),
        "a header name that is not UTF-8 allows no transaction or compression");
    String topic = command.text("topic");
    List<TopicPartitionInfo> partitions = topics.describe(topic);
    List<Object> rows = new ArrayList<>();
    for (long n : numbers(command)) {
      int partition = partition(command, n, partitions.size());
      long offset = RawProduce.write(topic, partitions.get(partition), Draft.of(command, n));
      rows.add(row(partition, offset));
    }
    return Json.object("records", rows);
  }

  private static long[] numbers(Command command) {
    long from = command.number("from", 0, 0);
    return LongStream.range(from, from + command.integer("count", 1, 0)).toArray();
  }

  private static int partition(Command command, long number, int partitions) {
    int partition = command.integer("partition", (int) (number % partitions), 0);
    Command.require(partition < partitions, "the topic has no partition " + partition);
    return partition;
  }

  private static Map<String, Object> row(int partition, long offset) {
    return Json.object("partition", partition, "offset", offset);
  }
}
