package workload;

import com.rabbitmq.stream.Environment;
import com.rabbitmq.stream.EnvironmentBuilder;

/** Idle producers and consumers of one stream, on the nodes that the stream client picks. */
final class StreamClients implements Roster.Member {
  static final String KEYS = "name stream producers consumers port balancer force-leader";

  private final EnvironmentBuilder builder;
  private final String stream;
  private final int producers;
  private final int consumers;
  private Environment environment;

  StreamClients(Command command, Endpoint endpoint) {
    builder =
        Streams.environment(command, endpoint)
            .forceLeaderForProducers(command.flag("force-leader", true));
    stream = command.text("stream");
    producers = command.integer("producers", 0, 0);
    consumers = command.integer("consumers", 0, 0);
  }

  @Override
  public void attach() {
    environment = builder.build();
    for (int i = 0; i < producers; i++) {
      environment.producerBuilder().stream(stream).build();
    }
    for (int i = 0; i < consumers; i++) {
      environment.consumerBuilder().stream(stream).messageHandler((context, message) -> {}).build();
    }
  }

  @Override
  public void stop(boolean abruptly) {
    if (environment != null) {
      environment.close();
    }
  }
}
