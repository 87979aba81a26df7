package workload;

import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.GroupListing;

/** Describes consumer groups. */
final class Groups {
  private Groups() {}

  static Map<String, Object> list(Admin admin) throws Exception {
    var groups = admin.listGroups().all().get().stream();
    return Json.object("groups", groups.map(GroupListing::groupId).sorted().toList());
  }

  static Map<String, Object> describe(Admin admin, String name) throws Exception {
    var group = admin.describeConsumerGroups(List.of(name)).all().get().get(name);
    Map<String, Long> committed = new TreeMap<>();
    admin
        .listConsumerGroupOffsets(name)
        .partitionsToOffsetAndMetadata()
        .get()
        .forEach((partition, at) -> committed.put(partition.toString(), at.offset()));
    return Json.object(
        "type", group.type().toString(),
        "state", group.groupState().toString(),
        "members", group.members().size(),
        "committed", committed);
  }
}
