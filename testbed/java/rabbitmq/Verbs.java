package workload;

import java.util.List;
import java.util.Map;

/** Carries out commands, and keeps the clients that they start. */
final class Verbs implements Console.Handler {
  private final Endpoint broker;
  private final Numbered numbered;
  private final Ledger ledger = new Ledger();
  private final Roster clients = new Roster();

  Verbs(Endpoint broker) {
    this.broker = broker;
    numbered = new NumberedMessages(broker);
  }

  @Override
  public Map<String, Object> run(Command command) throws Exception {
    Endpoint endpoint = broker.with(command);
    return switch (command.verb()) {
      case "responder" ->
          clients.start(command, new Responder(command.allowing(Responder.KEYS), endpoint, ledger));
      case "caller" ->
          clients.start(command, new Caller(command.allowing(Caller.KEYS), endpoint, ledger));
      case "send" -> send(command.allowing(Send.KEYS));
      case "await" -> {
        caller(command.allowing("caller within"))
            .open
            .await(command.number("within", 60_000, 0));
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
          clients.start(command, new StreamClients(command.allowing(StreamClients.KEYS), endpoint));
      case "stream-fill" -> Streams.fill(command.allowing(Streams.FILL_KEYS), endpoint);
      case "stream-read" -> Streams.read(command.allowing("stream port balancer count"), endpoint);
      default -> numbered.run(command);
    };
  }

  @Override
  public void close() {
    numbered.close();
    clients.close();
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
    boolean abruptly = command.flag("abruptly", false);
    Command.require(
        !abruptly || clients.running(command.text("name")) instanceof Party,
        "stream clients only stop cleanly");
    return clients.stop(command.text("name"), abruptly);
  }

  private Map<String, Object> fates(Command command) {
    List<Request> requests = ledger.requests(clients.pastCaller(command, Caller.class));
    return command.flag("summary", false)
        ? Fate.count(requests.stream().map(Request::fate).toList())
        : Json.object("requests", requests.stream().map(Request::row).toList());
  }

  private Caller caller(Command command) {
    return clients.caller(command, Caller.class);
  }
}
