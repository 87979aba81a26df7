package workload;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import org.apache.kafka.clients.admin.ListOffsetsResult;
import org.apache.kafka.clients.admin.ListTopicsOptions;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.admin.RecordsToDelete;
import org.apache.kafka.common.Node;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.TopicPartitionInfo;

/** Makes, changes and describes topics. Asking about one never creates it. */
final class Topics {
  private final Cluster cluster;

  Topics(Cluster cluster) {
    this.cluster = cluster;
  }

  Map<String, Object> create(Command command) throws Exception {
    Map<String, String> config = new HashMap<>();
    for (String entry : command.has("config") ? command.text("config").split(",") : new String[0]) {
      String[] pair = entry.split(":", 2);
      Command.require(pair.length == 2, "config is KEY:VALUE,...");
      config.put(pair[0], Command.decode(pair[1]));
    }
    int partitions = command.integer("partitions", 1, 1);
    short replicas = (short) command.integer("replicas", cluster.nodes, 1);
    NewTopic topic = new NewTopic(command.text("name"), partitions, replicas).configs(config);
    cluster.admin().createTopics(List.of(topic)).all().get();
    return awaitLeaders(topic.name(), partitions);
  }

  Map<String, Object> grow(Command command) throws Exception {
    String topic = command.text("topic");
    int total = describe(topic).size() + command.integer("count", 1, 1);
    cluster.admin().createPartitions(Map.of(topic, NewPartitions.increaseTo(total))).all().get();
    return awaitLeaders(topic, total);
  }

  Map<String, Object> truncate(Command command) throws Exception {
    Command.require(command.has("before"), "delete-records needs before=");
    var partition = new TopicPartition(command.text("topic"), command.integer("partition", 0, 0));
    var before = RecordsToDelete.beforeOffset(command.number("before", 0, 0));
    var deleted = cluster.admin().deleteRecords(Map.of(partition, before)).lowWatermarks();
    return Json.object("low", deleted.get(partition).get().lowWatermark());
  }

  Map<String, Object> delete(String topic) throws Exception {
    cluster.admin().deleteTopics(List.of(topic)).all().get();
    Cluster.until(topic + " to go", () -> !names().contains(topic));
    return Map.of();
  }

  List<String> names() throws Exception {
    var listed = cluster.admin().listTopics(new ListTopicsOptions().listInternal(true));
    return listed.names().get().stream().sorted().toList();
  }

  Map<String, Object> offsets(String topic) throws Exception {
    List<TopicPartition> partitions = partitions(topic);
    ListOffsetsResult low = list(partitions, OffsetSpec.earliest());
    ListOffsetsResult high = list(partitions, OffsetSpec.latest());
    // Those wait for a dead leader's successor, so the leaders are asked for afterwards.
    low.all().get();
    high.all().get();
    List<Object> rows = new ArrayList<>();
    for (TopicPartitionInfo info : describe(topic)) {
      TopicPartition partition = new TopicPartition(topic, info.partition());
      rows.add(
          Json.object(
              "partition", info.partition(),
              "low", low.partitionResult(partition).get().offset(),
              "high", high.partitionResult(partition).get().offset(),
              "leader", info.leader() == null ? null : info.leader().id(),
              "replicas", info.replicas().stream().map(Node::id).toList(),
              "isr", info.isr().stream().map(Node::id).toList()));
    }
    return Json.object("partitions", rows);
  }

  List<TopicPartition> partitions(String topic) throws Exception {
    return describe(topic).stream().map(it -> new TopicPartition(topic, it.partition())).toList();
  }

  List<TopicPartitionInfo> describe(String topic) throws Exception {
    var described = cluster.admin().describeTopics(List.of(topic)).allTopicNames();
    return described.get().get(topic).partitions();
  }

  /** Only a leader that serves its partition tells an offset. */
  private Map<String, Object> awaitLeaders(String topic, int count) throws Exception {
    Cluster.until(
        "the leaders of " + topic,
        () -> list(partitions(topic), OffsetSpec.latest()).all().get().size() == count);
    return Map.of();
  }

  private ListOffsetsResult list(List<TopicPartition> partitions, OffsetSpec which) {
    var wanted = partitions.stream().collect(Collectors.toMap(it -> it, it -> which));
    return cluster.admin().listOffsets(wanted);
  }
}
