package workload;

import java.io.IOException;
import java.util.Map;

/** The Kafka workload. */
public final class Main {
  private static final String USAGE = "kafka-workload --port P [--nodes N]";

  private Main() {}

  public static void main(String[] args) throws IOException {
    // The clients log every retry, and Spring every failure that a responder is told to have.
    System.getProperties().putIfAbsent("org.slf4j.simpleLogger.defaultLogLevel", "off");
    Console.serve(Console.options(args, USAGE), Main::open);
  }

  private static Verbs open(Map<String, String> options) {
    int nodes = Integer.parseInt(options.getOrDefault("--nodes", "1"));
    return new Verbs(new Cluster(Integer.parseInt(options.get("--port")), nodes));
  }
}
