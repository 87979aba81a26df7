package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.UncheckedIOException;
import java.io.Writer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** Reads one command a line and answers each with one line of JSON. */
public final class Main {
  private static final List<String> OPTIONS = List.of("--port", "--user", "--password", "--ledger");

  private Main() {}

  public static void main(String[] args) throws IOException {
    PrintStream answers = new PrintStream(new FileOutputStream(FileDescriptor.out), true, UTF_8);
    // Whatever a client library prints must not land among the answers.
    System.setOut(System.err);

    Map<String, String> options = options(args);
    Ledger ledger = new Ledger();
    if (options.containsKey("--ledger")) {
      Writer file = Files.newBufferedWriter(Path.of(options.get("--ledger")));
      Runtime.getRuntime().addShutdownHook(new Thread(() -> write(ledger, file)));
    }
    Endpoint endpoint =
        new Endpoint(
            Protocol.CORE,
            Integer.parseInt(options.get("--port")),
            options.getOrDefault("--user", "admin"),
            options.getOrDefault("--password", "admin"));
    Verbs verbs = new Verbs(endpoint, ledger);

    BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      if (!line.isBlank() && !line.strip().startsWith("#")) {
        answers.println(Json.write(answer(verbs, line)));
      }
    }
    verbs.close();
    System.exit(0);
  }

  private static Map<String, Object> answer(Verbs verbs, String line) {
    try {
      Map<String, Object> answer = Json.object("ok", true);
      answer.putAll(verbs.run(Command.parse(line)));
      return answer;
    } catch (Exception e) {
      return Json.object("ok", false, "error", Failures.describe(e));
    }
  }

  private static Map<String, String> options(String[] args) {
    Map<String, String> options = new HashMap<>();
    for (int i = 0; i + 1 < args.length; i += 2) {
      options.put(args[i], args[i + 1]);
    }
    if (args.length % 2 != 0
        || !OPTIONS.containsAll(options.keySet())
        || !options.getOrDefault("--port", "").matches("[0-9]{1,5}")) {
      System.err.println("usage: workload --port P [--user U --password W] [--ledger FILE]");
      System.exit(1);
    }
    return options;
  }

  private static void write(Ledger ledger, Writer file) {
    try (file) {
      for (Request request : ledger.requests(null)) {
        file.write(Json.write(request.row()) + "\n");
      }
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }
}
