package workload;

import java.io.IOException;
import java.util.Map;

/** The RabbitMQ workload. */
public final class Main {
  private static final String USAGE =
      "rabbitmq-workload --port P [--vhost V] [--user U --password W]";

  private Main() {}

  public static void main(String[] args) throws IOException {
    Console.serve(Console.options(args, USAGE), Main::open);
  }

  private static Verbs open(Map<String, String> options) {
    return new Verbs(
        new Endpoint(
            Integer.parseInt(options.get("--port")),
            options.getOrDefault("--vhost", "/"),
            options.getOrDefault("--user", "guest"),
            options.getOrDefault("--password", "guest")));
  }
}
