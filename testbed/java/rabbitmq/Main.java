package workload;

import java.io.IOException;
import java.util.Map;

/** The RabbitMQ workload. */
public final class Main {
  private static final String USAGE =
      "rabbitmq-workload --port P [--vhost V] [--user U --password W]";

  private Main() {}

  public static void main(String[] args) throws IOException {
    Map<String, String> options = Console.options(args, USAGE);
    Verbs verbs =
        new Verbs(
            new Endpoint(
                Integer.parseInt(options.get("--port")),
                options.getOrDefault("--vhost", "/"),
                options.getOrDefault("--user", "guest"),
                options.getOrDefault("--password", "guest")));
    Console.serve(verbs::run);
    verbs.close();
    System.exit(0);
  }
}
