package workload;

import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.springframework.kafka.annotation.EnableKafka;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.config.ConcurrentKafkaListenerContainerFactory;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.ContainerProperties;
import org.springframework.kafka.listener.KafkaMessageListenerContainer;
import org.springframework.kafka.requestreply.KafkaReplyTimeoutException;
import org.springframework.kafka.requestreply.ReplyingKafkaTemplate;
import org.springframework.kafka.support.KafkaHeaders;
import org.springframework.messaging.handler.annotation.SendTo;

/** ReplyingKafkaTemplate, and a listener with @SendTo. One that throws sends no reply. */
final class SpringKafka {
  private SpringKafka() {}

  @EnableKafka
  static class Listener {
    @KafkaListener(topics = "${queue}", groupId = "${queue}.responders")
    @SendTo
    public String respond(String kind) throws InterruptedException {
      return Plan.respond(kind);
    }
  }

  public static void main(String[] words) throws Exception {
    Plan.haltOnFailure();
    Options options = Options.parse(words);
    String topic = options.prefix() + "spring.quote";
    // From the earliest, so that nothing is lost while a consumer still looks for its place.
    Map<String, Object> settings =
        Map.of("bootstrap.servers", options.address(), "auto.offset.reset", "earliest");
    var producers =
        new DefaultKafkaProducerFactory<>(settings, new StringSerializer(), new StringSerializer());
    var consumers =
        new DefaultKafkaConsumerFactory<>(
            settings, new StringDeserializer(), new StringDeserializer());

    var containers = new ConcurrentKafkaListenerContainerFactory<String, String>();
    containers.setConsumerFactory(consumers);
    containers.setReplyTemplate(new KafkaTemplate<>(producers));
    SpringContext.start(Listener.class, topic, Map.of("kafkaListenerContainerFactory", containers));

    var replies = new ContainerProperties(options.prefix() + "spring.replies");
    replies.setGroupId(topic + ".callers");
    var template =
        new ReplyingKafkaTemplate<>(
            producers, new KafkaMessageListenerContainer<>(consumers, replies));
    template.start();
    if (!template.waitForAssignment(Duration.ofMinutes(2))) {
      throw new IllegalStateException("the caller got no partition");
    }
    Plan.run(topic, call -> make(call, template, topic));
  }

  private static void make(
      Call call, ReplyingKafkaTemplate<String, String, String> template, String topic)
      throws InterruptedException, ExecutionException {
    call.operation = topic;
    var request = new ProducerRecord<String, String>(topic, call.kind);
    if (call.isOneWay()) {
      template.send(request).get();
      return;
    }
    try {
      template.sendAndReceive(request).get();
    } catch (ExecutionException failure) {
      if (!(failure.getCause() instanceof KafkaReplyTimeoutException)) {
        throw failure;
      }
      call.timedOut();
    }
    var id = ByteBuffer.wrap(request.headers().lastHeader(KafkaHeaders.CORRELATION_ID).value());
    call.correlationId = new UUID(id.getLong(), id.getLong()).toString();
  }
}
