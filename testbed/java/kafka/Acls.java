package workload;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.common.acl.AccessControlEntry;
import org.apache.kafka.common.acl.AclBinding;
import org.apache.kafka.common.acl.AclBindingFilter;
import org.apache.kafka.common.acl.AclOperation;
import org.apache.kafka.common.acl.AclPermissionType;
import org.apache.kafka.common.resource.PatternType;
import org.apache.kafka.common.resource.Resource;
import org.apache.kafka.common.resource.ResourcePattern;
import org.apache.kafka.common.resource.ResourceType;

/** Grants rights to users. */
final class Acls {
  static final String KEYS = "user topic group cluster operations";

  private Acls() {}

  static Map<String, Object> grant(Admin admin, Command command) throws Exception {
    String principal = "User:" + command.text("user");
    List<AclBinding> bindings = new ArrayList<>();
    for (String name : command.text("operations").split(",")) {
      AclOperation operation = AclOperation.fromString(name);
      Command.require(!operation.isUnknown(), "unknown operation " + name);
      var entry = new AccessControlEntry(principal, "*", operation, AclPermissionType.ALLOW);
      resources(command).forEach(resource -> bindings.add(new AclBinding(resource, entry)));
    }
    admin.createAcls(bindings).all().get();
    Cluster.until(
        "the ACLs",
        () -> admin.describeAcls(AclBindingFilter.ANY).values().get().containsAll(bindings));
    return Map.of();
  }

  private static List<ResourcePattern> resources(Command command) {
    List<ResourcePattern> resources = new ArrayList<>();
    if (command.has("topic")) {
      resources.add(pattern(ResourceType.TOPIC, command.text("topic")));
    }
    if (command.has("group")) {
      resources.add(pattern(ResourceType.GROUP, command.text("group")));
    }
    if (command.flag("cluster", false)) {
      resources.add(pattern(ResourceType.CLUSTER, Resource.CLUSTER_NAME));
    }
    Command.require(!resources.isEmpty(), "acl needs topic=, group= or cluster=true");
    return resources;
  }

  /** A lone star is Kafka's own literal for everything. */
  private static ResourcePattern pattern(ResourceType type, String name) {
    return name.length() > 1 && name.endsWith("*")
        ? new ResourcePattern(type, name.substring(0, name.length() - 1), PatternType.PREFIXED)
        : new ResourcePattern(type, name, PatternType.LITERAL);
  }
}
