package workload;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** Carries out commands, and keeps the callers and responders that they start. */
final class Verbs implements Console.Handler {
  private final Endpoint broker;
  private final Numbered numbered;
  private final Ledger ledger = new Ledger();
  private final Map<String, Client> clients = new HashMap<>();
  // Fates outlive a stopped caller.
  private final Set<String> callerNames = new HashSet<>();
  // Temporary queues last only as long as their connection.
  private final List<Management> queueOwners = new ArrayList<>();

  Verbs(Endpoint broker) {
    this.broker = broker;
    numbered = new NumberedMessages(broker);
  }

  @Override
  public Map<String, Object> run(Command command) throws Exception {
    Endpoint endpoint = broker.with(command);
    return switch (command.verb()) {
      case "responder" -> responder(command.allowing(Behaviour.KEYS), endpoint);
      case "caller" -> caller(command.allowing(Caller.KEYS), endpoint);
      case "send" -> send(command.allowing(Send.KEYS));
      case "await" -> await(command.allowing("caller replies within"));
      case "stop" -> stop(command.allowing("name abruptly"));
      case "fates" -> fates(command.allowing("caller summary"));
      case "forget" -> {
        ledger.clear();
        yield Map.of();
      }
      case "reply" ->
          Queues.reply(command.allowing("queue correlation count protocol port"), endpoint);
      case "queue" ->
          Queues.queue(command.allowing("name create purge-on-no-consumers port"), endpoint);
      case "queues" -> queues(command.allowing("prefix count temporary port"), endpoint);
      case "fill" -> Contents.fill(command.allowing(Contents.FILL_KEYS), endpoint);
      case "inspect" -> Contents.inspect(command.allowing("queue port"), endpoint);
      case "browse" -> Queues.browse(command.allowing("queue port"), endpoint);
      case "drain" -> Queues.drain(command.allowing("queue port"), endpoint);
      case "manage" ->
          Queues.manage(command.allowing("resource operation attribute args port"), endpoint);
      default -> numbered.run(command);
    };
  }

  @Override
  public void close() {
    numbered.close();
    for (Client client : clients.values()) {
      try {
        client.stop(false);
      } catch (Exception e) {
        Failures.warn(client.name, e);
      }
    }
    for (Management owner : queueOwners) {
      try {
        owner.close();
      } catch (Exception e) {
        Failures.warn("temporary queues", e);
      }
    }
  }

  private Map<String, Object> queues(Command command, Endpoint endpoint) throws Exception {
    String prefix = command.text("prefix");
    long count = command.number("count", 1, 0);
    boolean temporary = command.flag("temporary", false);
    Management management = new Management(endpoint);
    for (long number = 0; number < count; number++) {
      management.createQueue(prefix + "." + number, temporary);
    }
    if (temporary) {
      queueOwners.add(management);
    } else {
      management.close();
    }
    return Map.of();
  }

  private Map<String, Object> responder(Command command, Endpoint endpoint) throws Exception {
    start(new Responder(freeName(command), Behaviour.of(command), endpoint, ledger));
    return Map.of();
  }

  private Map<String, Object> caller(Command command, Endpoint endpoint) throws Exception {
    String name = freeName(command);
    start(Caller.connect(command, endpoint, ledger));
    callerNames.add(name);
    return Map.of();
  }

  private Map<String, Object> send(Command command) throws Exception {
    Send send = new Send(command, runningCaller(command), ledger);
    if (command.flag("background", false)) {
      send.runInBackground();
      return Map.of();
    }
    return Json.object("sent", send.run());
  }

  private Map<String, Object> await(Command command) throws Exception {
    runningCaller(command)
        .await(command.number("replies", -1, 0), command.number("within", 60_000, 0));
    return Map.of();
  }

  private Map<String, Object> stop(Command command) throws Exception {
    String name = command.text("name");
    boolean abruptly = command.flag("abruptly", false);
    Command.require(clients.containsKey(name), "nothing is running as " + name);
    clients.remove(name).stop(abruptly);
    return Map.of();
  }

  private Map<String, Object> fates(Command command) {
    String caller = command.text("caller", null);
    Command.require(caller == null || callerNames.contains(caller), "no caller is named " + caller);
    List<Request> requests = ledger.requests(caller);
    if (!command.flag("summary", false)) {
      return Json.object("requests", requests.stream().map(Request::row).toList());
    }
    return Fate.count(requests.stream().map(Request::fate).toList());
  }

  private void start(Client client) throws Exception {
    try {
      client.attach();
    } catch (Exception e) {
      client.stop(false);
      throw e;
    }
    clients.put(client.name, client);
  }

  private String freeName(Command command) {
    String name = command.text("name");
    Command.require(!clients.containsKey(name), name + " is already running");
    return name;
  }

  private Caller runningCaller(Command command) {
    String name = command.text("caller");
    if (clients.get(name) instanceof Caller caller) {
      return caller;
    }
    throw new IllegalArgumentException("no caller is running as " + name);
  }
}
