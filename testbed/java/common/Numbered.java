package workload;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.IntStream;

/** The verbs that account for each message by the number in its body, alike on every broker. */
abstract class Numbered {
  private static final Pattern BODY = Pattern.compile("message ([0-9]+) x*\\.");

  /** One consumer of one queue. */
  interface Reader {
    /** The row of the next message, or null if none comes for a moment. */
    Map<String, Object> next() throws Exception;

    /** Acknowledges every message that {@link #next} has returned. */
    void accept() throws Exception;

    /** Fails the last message, as an application on this broker would. */
    void fail() throws Exception;

    /** Whether the queue has nothing more for this reader, now or after a delay. */
    boolean isDrained() throws Exception;

    void close() throws Exception;
  }

  private final Map<String, Worker> workers = new HashMap<>();
  private final List<Reader> holders = new ArrayList<>();

  abstract void put(Command command) throws Exception;

  abstract List<Map<String, Object>> list(List<String> queues) throws Exception;

  /** A reader that is given no more than {@code prefetch} messages before it acknowledges. */
  abstract Reader open(Command command, int prefetch) throws Exception;

  final Map<String, Object> run(Command command) throws Exception {
    switch (command.verb()) {
      case "put" -> put(command);
      case "list" -> {
        String queues = command.allowing("queues").text("queues");
        return Json.object("messages", list(List.of(queues.split(","))));
      }
      case "worker" -> startOrChangeWorker(command.allowing(Worker.KEYS));
      case "finish" -> {
        Worker worker = workers.remove(command.allowing("queue").text("queue"));
        Command.require(worker != null, "that queue has no worker");
        return Json.object("messages", worker.finish());
      }
      case "take" -> {
        return Json.object("messages", take(command.allowing("queue count hold")));
      }
      case "release" -> release();
      default -> throw new IllegalArgumentException("unknown verb " + command.verb());
    }
    return Map.of();
  }

  void close() {
    workers.values().forEach(Worker::abandon);
    try {
      release();
    } catch (Exception e) {
      Failures.warn("held messages", e);
    }
  }

  /** The numbers that a {@code put} asks for. */
  static int[] numbers(Command command) {
    int from = command.integer("from", 0, 0);
    return IntStream.range(from, from + command.integer("count", 1, 0)).toArray();
  }

  static String body(Command command, int number) {
    return "message " + number + " " + "x".repeat(command.integer("padding", 0, 0)) + ".";
  }

  /** The number is null if the body is not one that {@code put} wrote. */
  static Map<String, Object> row(String queue, String body, String mark) {
    Matcher matcher = BODY.matcher(body == null ? "" : body);
    Integer number = matcher.matches() ? Integer.valueOf(matcher.group(1)) : null;
    return Json.object("queue", queue, "n", number, "mark", mark);
  }

  private void startOrChangeWorker(Command command) throws Exception {
    String queue = command.text("queue");
    if (workers.containsKey(queue)) {
      workers.get(queue).behave(command);
    } else {
      workers.put(queue, new Worker(command, open(command, Worker.PREFETCH)));
    }
  }

  private List<Map<String, Object>> take(Command command) throws Exception {
    int count = command.integer("count", 1, 1);
    Reader reader = open(command, count);
    holders.add(reader);
    List<Map<String, Object>> rows = new ArrayList<>();
    long deadline = System.currentTimeMillis() + Worker.PATIENCE_MS;
    while (rows.size() < count) {
      Command.require(System.currentTimeMillis() < deadline, "the queue has too few messages");
      Map<String, Object> row = reader.next();
      if (row != null) {
        rows.add(row);
      }
    }
    if (!command.flag("hold", false)) {
      holders.remove(reader);
      acceptAndClose(reader);
    }
    return rows;
  }

  void acceptAndClose(Reader reader) throws Exception {
    reader.accept();
    reader.close();
  }

  private void release() throws Exception {
    while (!holders.isEmpty()) {
      holders.remove(0).close();
    }
  }
}
