package workload;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.io.Writer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;

/** The JMS workload. */
public final class Main {
  private static final String USAGE = "workload --port P [--user U --password W] [--ledger FILE]";

  private Main() {}

  public static void main(String[] args) throws IOException {
    Map<String, String> options = Console.options(args, USAGE);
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
    Console.serve(verbs::run);
    verbs.close();
    System.exit(0);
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
