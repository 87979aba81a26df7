package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Function;

/** Reads one command a line and answers each with one line of JSON. */
final class Console {
  interface Handler {
    /** Returns the fields of the answer. */
    Map<String, Object> run(Command command) throws Exception;

    /** Stops every client. */
    void close();
  }

  private static final long RESET_PATIENCE_MS = 10_000;

  private final Map<String, String> options;
  private final Function<Map<String, String>, Handler> open;
  private Handler handler;

  private Console(Map<String, String> options, Function<Map<String, String>, Handler> open) {
    this.options = options;
    this.open = open;
    handler = open.apply(options);
  }

  /** Exits unless there is a port, and every option has a value and is named in the usage. */
  static Map<String, String> options(String[] args, String usage) {
    List<String> known =
        List.of(usage.split("[ \\[]")).stream().filter(word -> word.startsWith("--")).toList();
    Map<String, String> options = new HashMap<>();
    for (int i = 0; i + 1 < args.length; i += 2) {
      options.put(args[i], args[i + 1]);
    }
    if (args.length % 2 != 0
        || !known.containsAll(options.keySet())
        || !options.getOrDefault("--port", "").matches("[0-9]{1,5}")) {
      System.err.println("usage: " + usage);
      System.exit(1);
    }
    return options;
  }

  /** Exits at the end of input. */
  static void serve(Map<String, String> options, Function<Map<String, String>, Handler> open)
      throws IOException {
    Console console = new Console(options, open);
    PrintStream answers = new PrintStream(new FileOutputStream(FileDescriptor.out), true, UTF_8);
    // Whatever a client library prints must not land among the answers.
    System.setOut(System.err);
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      if (!line.isBlank() && !line.strip().startsWith("#")) {
        answers.println(Json.write(console.answer(line)));
      }
    }
    console.handler.close();
    System.exit(0);
  }

  private Map<String, Object> answer(String line) {
    try {
      Command command = Command.parse(line);
      Map<String, Object> answer = Json.object("ok", true);
      if (command.verb().equals("pause")) {
        Command.require(command.allowing("ms").has("ms"), "pause needs ms=");
        Thread.sleep(command.number("ms", 0, 0));
      } else if (command.verb().equals("reset")) {
        reset(command.allowing("port vhost nodes"));
      } else {
        answer.putAll(handler.run(command));
      }
      return answer;
    } catch (Exception e) {
      return Json.object("ok", false, "error", Failures.describe(e));
    }
  }

  private void reset(Command command) throws InterruptedException {
    Thread closing = new Thread(handler::close);
    closing.start();
    closing.join(RESET_PATIENCE_MS);
    if (closing.isAlive()) {
      // Their broker is frozen or gone. Clients that stayed would disturb whatever comes next.
      Runtime.getRuntime().halt(1);
    }
    command.values().forEach((key, value) -> options.put("--" + key, value));
    handler = open.apply(options);
  }
}
