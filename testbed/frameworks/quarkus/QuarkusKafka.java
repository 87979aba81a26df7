package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.quarkus.runtime.Quarkus;
import io.quarkus.runtime.QuarkusApplication;
import io.quarkus.runtime.annotations.QuarkusMain;
import io.smallrye.reactive.messaging.annotations.Blocking;
import io.smallrye.reactive.messaging.kafka.reply.KafkaRequestReply;
import io.smallrye.reactive.messaging.kafka.reply.KafkaRequestReplyTimeoutException;
import jakarta.enterprise.context.ApplicationScoped;
import jakarta.inject.Inject;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.header.Header;
import org.eclipse.microprofile.config.inject.ConfigProperty;
import org.eclipse.microprofile.reactive.messaging.Channel;
import org.eclipse.microprofile.reactive.messaging.Emitter;
import org.eclipse.microprofile.reactive.messaging.Incoming;
import org.eclipse.microprofile.reactive.messaging.Outgoing;

/** KafkaRequestReply, and a handler. One that throws sends no reply, but a dead letter. */
@QuarkusMain
public final class QuarkusKafka {
  private static volatile String lastId;

  private QuarkusKafka() {}

  public static void main(String[] words) {
    Options options = Options.parse(words);
    System.setProperty("kafka.bootstrap.servers", options.address());
    System.setProperty("calls.topic", options.prefix() + "quarkus.quote");
    Quarkus.run(Caller.class);
  }

  @ApplicationScoped
  public static class Responder {
    @Incoming("quotes")
    @Outgoing("replies")
    @Blocking
    public String respond(ConsumerRecord<String, String> request) throws InterruptedException {
      // The caller is never told the id that Quarkus chose.
      Header id = request.headers().lastHeader("REPLY_CORRELATION_ID");
      if (id != null) {
        lastId = new String(id.value(), UTF_8);
      }
      return Plan.respond(request.value());
    }
  }

  public static class Caller implements QuarkusApplication {
    @Inject
    @Channel("calls")
    KafkaRequestReply<String, String> calls;

    @Inject
    @Channel("events")
    Emitter<String> events;

    @ConfigProperty(name = "calls.topic")
    String topic;

    @Override
    public int run(String... words) throws Exception {
      calls.waitForAssignments().await().indefinitely();
      Plan.run(topic, this::make);
      return 0;
    }

    private void make(Call call) {
      call.operation = topic;
      if (call.isOneWay()) {
        events.send(call.kind).toCompletableFuture().join();
        return;
      }
      lastId = null;
      try {
        calls.request(call.kind).await().indefinitely();
      } catch (KafkaRequestReplyTimeoutException timeout) {
        call.timedOut();
      }
      call.correlationId = lastId;
    }
  }
}
