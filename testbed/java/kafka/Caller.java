package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.header.Headers;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.listener.ContainerProperties;
import org.springframework.kafka.listener.KafkaMessageListenerContainer;
import org.springframework.kafka.requestreply.ReplyingKafkaTemplate;
import org.springframework.kafka.support.KafkaHeaders;
import org.springframework.kafka.support.SendResult;
import org.springframework.kafka.support.TopicPartitionOffset;

/** Calls through Spring's ReplyingKafkaTemplate, and tells the ledger what passes. */
final class Caller implements Roster.Member {
  static final String KEYS = "name reply binary correlation-header reply-header reply-partition";

  final String name;
  final String replyTopic;
  final OpenWork open = new OpenWork();
  final CountDownLatch stopped = new CountDownLatch(1);
  private final Ledger ledger;
  private final boolean binary;
  private final String correlationHeader;
  private final DefaultKafkaProducerFactory<byte[], byte[]> producers;
  private final KafkaMessageListenerContainer<byte[], byte[]> replies;
  private final Template template;
  private final Map<String, Integer> sentByTopic = new HashMap<>();
  private Request sending;

  Caller(Command command, Cluster cluster, Ledger ledger) {
    this.ledger = ledger;
    name = command.text("name");
    replyTopic = command.text("reply");
    binary = command.flag("binary", true);
    correlationHeader = command.text("correlation-header", KafkaHeaders.CORRELATION_ID);
    ContainerProperties source =
        command.has("reply-partition")
            ? new ContainerProperties(
                new TopicPartitionOffset(replyTopic, command.integer("reply-partition", 0, 0)))
            : new ContainerProperties(replyTopic);
    source.setGroupId(replyTopic + "." + name);
    producers = new DefaultKafkaProducerFactory<>(cluster.producer("linger.ms", 0));
    replies =
        new KafkaMessageListenerContainer<>(
            new DefaultKafkaConsumerFactory<byte[], byte[]>(cluster.consumer()), source);
    template = new Template();
    template.setBinaryCorrelation(binary);
    template.setCorrelationHeaderName(correlationHeader);
    template.setReplyTopicHeaderName(command.text("reply-header", KafkaHeaders.REPLY_TOPIC));
  }

  @Override
  public void attach() throws Exception {
    template.start();
    Cluster.until(name + "'s partitions", () -> Responder.isAssigned(replies));
  }

  @Override
  public void stop(boolean abruptly) {
    stopped.countDown();
    synchronized (this) {
      template.stop();
      template.destroy();
      producers.destroy();
    }
  }

  synchronized int nextPartition(String topic) {
    return (sentByTopic.merge(topic, 1, Integer::sum) - 1) % template.partitionsFor(topic).size();
  }

  /** Completes once the broker has the request. */
  synchronized CompletableFuture<?> call(Request request, int partition, byte[] body) {
    var record =
        new ProducerRecord<byte[], byte[]>(request.topic, partition, request.sentAt, null, body);
    if (request.traceparent != null) {
      record.headers().add("traceparent", request.traceparent.getBytes(UTF_8));
    }
    sending = request;
    return template
        .sendAndReceive(record, Duration.ofMillis(request.timeoutMs))
        .getSendFuture()
        .thenAccept(result -> request.written(result.getRecordMetadata()));
  }

  private String correlationId(Headers headers) {
    Header header = headers.lastHeader(correlationHeader);
    if (header == null || header.value() == null) {
      return null;
    }
    if (binary && header.value().length == 16) {
      ByteBuffer bytes = ByteBuffer.wrap(header.value());
      return new UUID(bytes.getLong(), bytes.getLong()).toString();
    }
    return new String(header.value(), UTF_8);
  }

  private final class Template extends ReplyingKafkaTemplate<byte[], byte[], byte[]> {
    Template() {
      super(producers, replies);
    }

    /** Spring has chosen the correlation id by now, and no reply can have come yet. */
    @Override
    public CompletableFuture<SendResult<byte[], byte[]>> send(
        ProducerRecord<byte[], byte[]> record) {
      sending.correlationId = correlationId(record.headers());
      ledger.add(sending);
      return super.send(record);
    }

    /** Spring's futures would hide the replies that are late. */
    @Override
    public void onMessage(List<ConsumerRecord<byte[], byte[]>> records) {
      records.forEach(
          it -> ledger.answer(Caller.this, correlationId(it.headers()), it.timestamp()));
      super.onMessage(records);
    }
  }
}
