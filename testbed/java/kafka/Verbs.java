package workload;

import java.util.List;
import java.util.Map;

/** Carries out commands, and keeps the clients that they start. */
final class Verbs implements Console.Handler {
  private final Cluster cluster;
  private final Topics topics;
  private final Produce produce;
  private final Numbered numbered;
  private final Ledger ledger = new Ledger();
  private final Roster clients = new Roster();

  Verbs(Cluster cluster) {
    this.cluster = cluster;
    topics = new Topics(cluster);
    produce = new Produce(cluster, topics);
    numbered = new NumberedMessages(cluster, topics);
  }

  @Override
  public Map<String, Object> run(Command command) throws Exception {
    return switch (command.verb()) {
      case "responder" ->
          clients.start(command, new Responder(command.allowing(Responder.KEYS), cluster));
      case "caller" ->
          clients.start(command, new Caller(command.allowing(Caller.KEYS), cluster, ledger));
      case "send" -> send(command.allowing(Send.KEYS));
      case "await" -> {
        Caller caller = clients.caller(command.allowing("caller within"), Caller.class);
        caller.open.await(command.number("within", 60_000, 0));
        yield Map.of();
      }
      case "stop" -> clients.stop(command.allowing("name").text("name"), false);
      case "fates" -> fates(command.allowing("caller summary"));
      case "forget" -> {
        ledger.clear();
        yield Map.of();
      }
      case "topic" -> topics.create(command.allowing("name partitions replicas config"));
      case "topics" -> Json.object("topics", topics.names());
      case "offsets" -> topics.offsets(command.allowing("topic").text("topic"));
      case "add-partitions" -> topics.grow(command.allowing("topic count"));
      case "delete-records" -> topics.truncate(command.allowing("topic partition before"));
      case "delete-topic" -> topics.delete(command.allowing("topic").text("topic"));
      case "groups" -> Groups.list(cluster.admin());
      case "group" -> Groups.describe(cluster.admin(), command.allowing("name").text("name"));
      case "acl" -> Acls.grant(cluster.admin(), command.allowing(Acls.KEYS));
      case "produce" -> produce.run(command.allowing(Produce.KEYS));
      case "commit", "abort" ->
          produce.end(command.allowing("name").text("name"), command.verb().equals("commit"));
      case "read" -> Read.all(cluster, topics.partitions(command.allowing("topic").text("topic")));
      case "flows" -> new Flows(command.allowing(Flows.KEYS)).write(cluster);
      default -> numbered.run(command);
    };
  }

  @Override
  public void close() {
    numbered.close();
    clients.close();
    produce.close();
    cluster.close();
  }

  private Map<String, Object> send(Command command) throws Exception {
    Caller caller = clients.caller(command, Caller.class);
    Send send = new Send(command, caller);
    if (command.flag("background", false)) {
      caller.open.inBackground(send::run);
      return Map.of();
    }
    return Json.object("sent", send.run());
  }

  private Map<String, Object> fates(Command command) {
    List<Request> requests = ledger.requests(clients.pastCaller(command, Caller.class));
    return command.flag("summary", false)
        ? Fate.count(requests.stream().map(Request::fate).toList())
        : Json.object("requests", requests.stream().map(Request::row).toList());
  }
}
