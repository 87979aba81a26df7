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
    Map<String, String> options = Console.options(args, USAGE);
    int nodes = Integer.parseInt(options.getOrDefault("--nodes", "1"));
    Verbs verbs = new Verbs(new Cluster(Integer.parseInt(options.get("--port")), nodes));
    Console.serve(verbs::run);
    verbs.close();
    System.exit(0);
  }
}
