package workload;

import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** Carries out commands, and keeps the clients that they start. */
final class Verbs {
  private final Endpoint broker;
  private final Ledger ledger = new Ledger();
  private final Map<String, Client> clients = new HashMap<>();
  // Fates outlive a stopped caller.
  private final Set<String> callerNames = new HashSet<>();

  Verbs(Endpoint broker) {
    this.broker = broker;
  }

  Map<String, Object> run(Command command) throws Exception {
    Endpoint endpoint = broker.with(command);
    return switch (command.verb()) {
      case "responder" ->
          start(command, new Responder(command.allowing(Responder.KEYS), endpoint, ledger));
      case "caller" -> start(command, new Caller(command.allowing(Caller.KEYS), endpoint, ledger));
      case "send" -> send(command.allowing(Send.KEYS));
      case "await" -> {
        caller(command.allowing("caller within")).await(command.number("within", 60_000, 0));
        yield Map.of();
      }
      case "stop" -> stop(command.allowing("name abruptly"));
      case "fates" -> fates(command.allowing("caller summary"));
      case "forget" -> {
        ledger.clear();
        yield Map.of();
      }
      case "fill" -> endpoint.onChannel(new Fill(command.allowing(Fill.KEYS), endpoint));
      case "drain" -> endpoint.onChannel(new Drain(command.allowing("queue bodies port")));
      case "reject" -> Queues.reject(command.allowing("queue count port"), endpoint);
      case "queue" -> Queues.look(command.allowing("name port"), endpoint);
      case "declare" -> Queues.declare(command.allowing("queue type dead-letter port"), endpoint);
      case "flood" -> new Flood(command.allowing("queue seconds rate size port")).run(endpoint);
      case "stream-clients" ->
          start(command, new StreamClients(command.allowing(StreamClients.KEYS), endpoint));
      case "stream-fill" -> Streams.fill(command.allowing(Streams.FILL_KEYS), endpoint);
      case "stream-read" -> Streams.read(command.allowing("stream port balancer count"), endpoint);
      default -> throw new IllegalArgumentException("unknown verb " + command.verb());
    };
  }

  void close() {
    clients.forEach(
        (name, client) -> {
          try {
            client.stop(false);
          } catch (Exception e) {
            Failures.warn(name, e);
          }
        });
  }

  private Map<String, Object> start(Command command, Client client) throws Exception {
    String name = command.text("name");
    Command.require(!clients.containsKey(name), name + " is already running");
    try {
      client.attach();
    } catch (Exception e) {
      client.stop(false);
      throw e;
    }
    clients.put(name, client);
    if (client instanceof Caller) {
      callerNames.add(name);
    }
    return Map.of();
  }

  private Map<String, Object> send(Command command) throws Exception {
    Send send = new Send(command, caller(command), ledger);
    if (command.flag("background", false)) {
      send.runInBackground();
      return Map.of();
    }
    return Json.object("sent", send.run());
  }

  private Map<String, Object> stop(Command command) throws Exception {
    String name = command.text("name");
    Command.require(clients.containsKey(name), "nothing is running as " + name);
    boolean abruptly = command.flag("abruptly", false);
    Command.require(
        !abruptly || clients.get(name) instanceof Party, "stream clients only stop cleanly");
    clients.remove(name).stop(abruptly);
    return Map.of();
  }

  private Map<String, Object> fates(Command command) {
    String caller = command.text("caller", null);
    Command.require(caller == null || callerNames.contains(caller), "no caller is named " + caller);
    List<Request> requests = ledger.requests(caller);
    return command.flag("summary", false)
        ? Fate.count(requests.stream().map(Request::fate).toList())
        : Json.object("requests", requests.stream().map(Request::row).toList());
  }

  private Caller caller(Command command) {
    if (clients.get(command.text("caller")) instanceof Caller caller) {
      return caller;
    }
    throw new IllegalArgumentException("no caller is running as " + command.text("caller"));
  }
}
