package workload;

import java.io.IOException;
import java.util.Map;

/** The JMS workload. */
public final class Main {
  private static final String USAGE = "workload --port P [--user U --password W]";

  private Main() {}

  public static void main(String[] args) throws IOException {
    Console.serve(Console.options(args, USAGE), Main::open);
  }

  private static Verbs open(Map<String, String> options) {
    return new Verbs(
        new Endpoint(
            Protocol.CORE,
            Integer.parseInt(options.get("--port")),
            options.getOrDefault("--user", "admin"),
            options.getOrDefault("--password", "admin")));
  }
}
