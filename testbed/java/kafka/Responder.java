package workload;

import java.util.Map;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.kafka.annotation.KafkaListenerAnnotationBeanPostProcessor;
import org.springframework.kafka.config.ConcurrentKafkaListenerContainerFactory;
import org.springframework.kafka.config.KafkaListenerConfigUtils;
import org.springframework.kafka.config.KafkaListenerEndpointRegistry;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.ContainerProperties;
import org.springframework.kafka.listener.DeadLetterPublishingRecoverer;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.kafka.listener.MessageListenerContainer;
import org.springframework.kafka.retrytopic.RetryTopicConfiguration;
import org.springframework.kafka.retrytopic.RetryTopicConfigurationBuilder;
import org.springframework.scheduling.concurrent.ThreadPoolTaskScheduler;
import org.springframework.util.backoff.FixedBackOff;

/** A small Spring application around one {@link Listener}. */
final class Responder implements Roster.Member {
  static final String KEYS =
      "name queue group group-protocol mode delay drop-every late-every late fail-every exception"
          + " correlation-header reply-header";

  private final AnnotationConfigApplicationContext context =
      new AnnotationConfigApplicationContext();
  private final KafkaListenerEndpointRegistry containers = new KafkaListenerEndpointRegistry();
  private final DefaultKafkaProducerFactory<byte[], byte[]> producers;
  private final KafkaTemplate<byte[], byte[]> template;
  private final Listener listener;

  Responder(Command command, Cluster cluster) {
    producers = new DefaultKafkaProducerFactory<>(cluster.producer("linger.ms", 0));
    template = new KafkaTemplate<>(producers);
    listener = new Listener(command, template);
    var factory = containerFactory(command, cluster);
    context.registerBean(
        KafkaListenerConfigUtils.KAFKA_LISTENER_ANNOTATION_PROCESSOR_BEAN_NAME,
        KafkaListenerAnnotationBeanPostProcessor.class);
    context.registerBean(
        KafkaListenerConfigUtils.KAFKA_LISTENER_ENDPOINT_REGISTRY_BEAN_NAME,
        KafkaListenerEndpointRegistry.class,
        () -> containers);
    context.registerBean(
        "kafkaListenerContainerFactory",
        ConcurrentKafkaListenerContainerFactory.class,
        () -> factory);
    if (listener.mode.is("retry-topic")) {
      context.registerBean(ThreadPoolTaskScheduler.class);
      context.registerBean(RetryTopicConfiguration.class, this::oneRetry);
    }
    context.registerBean(Listener.class, () -> listener);
  }

  static boolean isAssigned(MessageListenerContainer container) {
    var partitions = container.getAssignedPartitions();
    return partitions != null && !partitions.isEmpty();
  }

  @Override
  public void attach() throws Exception {
    context.refresh();
    // Otherwise the first reply would pay for starting the producer.
    template.partitionsFor(listener.topic());
    for (MessageListenerContainer container : containers.getListenerContainers()) {
      Cluster.until(
          "a partition of " + listener.topic(),
          () -> !container.isAutoStartup() || isAssigned(container));
    }
  }

  @Override
  public void stop(boolean abruptly) {
    // The containers hear of it first, or a released listener would be handed the next record.
    containers.getListenerContainers().forEach(container -> container.stop(() -> {}));
    listener.stopped.countDown();
    context.close();
    producers.destroy();
  }

  private ConcurrentKafkaListenerContainerFactory<byte[], byte[]> containerFactory(
      Command command, Cluster cluster) {
    Command.Choice protocol = command.choice("group-protocol", "classic", "consumer");
    Map<String, Object> settings =
        cluster.consumer("group.protocol", protocol.kind(), "max.poll.interval.ms", 86_400_000);
    if (protocol.is("classic")) {
      // A member learns from a heartbeat that another wants to join.
      settings.put("heartbeat.interval.ms", 500);
    }
    var factory = new ConcurrentKafkaListenerContainerFactory<byte[], byte[]>();
    factory.setConsumerFactory(new DefaultKafkaConsumerFactory<>(settings));
    factory.setReplyTemplate(template);
    factory.setCorrelationHeaderName(listener.correlationHeader);
    factory.setCommonErrorHandler(
        new DefaultErrorHandler(
            new DeadLetterPublishingRecoverer(template), new FixedBackOff(0, 0)));
    factory.getContainerProperties().setStopImmediate(true);
    if (listener.mode.is("hang")) {
      // So that the record in hand is not committed at the stop.
      factory.getContainerProperties().setAckMode(ContainerProperties.AckMode.MANUAL);
    }
    return factory;
  }

  private RetryTopicConfiguration oneRetry() {
    return RetryTopicConfigurationBuilder.newInstance()
        .maxAttempts(2)
        .fixedBackOff(100)
        .doNotAutoCreateRetryTopics()
        .autoStartDltHandler(false)
        .create(template);
  }
}
