package workload;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import java.nio.ByteBuffer;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.header.Header;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.support.KafkaHeaders;
import org.springframework.messaging.Message;
import org.springframework.messaging.handler.annotation.SendTo;
import org.springframework.messaging.support.MessageBuilder;

/** Answers the requests of one topic, or fails to in a chosen way. Spring calls what is public. */
public final class Listener {
  private static final byte[] BODY = "reply".getBytes(UTF_8);

  final Command.Choice mode;
  final String correlationHeader;
  final CountDownLatch stopped = new CountDownLatch(1);
  private final KafkaTemplate<byte[], byte[]> template;
  private final String topic;
  private final String group;
  private final String replyHeader;
  private final Command.Choice exception;
  private final long delay;
  private final long failEvery;
  private final long dropEvery;
  private final long lateEvery;
  private final long late;
  private final AtomicLong received = new AtomicLong();

  Listener(Command command, KafkaTemplate<byte[], byte[]> template) {
    Command.require(
        command.has("late-every") == command.has("late"), "late-every and late go together");
    this.template = template;
    topic = command.text("queue");
    group = command.text("group", topic + ".responders");
    mode = command.choice("mode", "answer", "ignore", "hang", "fail", "retry-topic");
    correlationHeader = command.text("correlation-header", KafkaHeaders.CORRELATION_ID);
    replyHeader = command.text("reply-header", KafkaHeaders.REPLY_TOPIC);
    exception = command.choice("exception", "state", "argument");
    delay = command.number("delay", 0, 0);
    boolean fails = mode.is("fail") || mode.is("retry-topic");
    failEvery = command.number("fail-every", fails ? 1 : Long.MAX_VALUE, 1);
    dropEvery = command.number("drop-every", Long.MAX_VALUE, 1);
    lateEvery = command.number("late-every", Long.MAX_VALUE, 1);
    late = command.number("late", 0, 0);
  }

  public String topic() {
    return topic;
  }

  public String group() {
    return group;
  }

  /** Spring adds the correlation id and the partition to the reply, and sends nothing for null. */
  @KafkaListener(topics = "#{__listener.topic()}", groupId = "#{__listener.group()}")
  @SendTo
  public Message<byte[]> receive(ConsumerRecord<byte[], byte[]> request)
      throws InterruptedException {
    long number = received.incrementAndGet();
    stopped.await(mode.is("hang") ? Long.MAX_VALUE : delay, MILLISECONDS);
    if (number % failEvery == 0) {
      String complaint = "cannot handle offset " + request.offset();
      throw exception.is("state")
          ? new IllegalStateException(complaint)
          : new IllegalArgumentException(complaint);
    }
    Header replyTo = request.headers().lastHeader(replyHeader);
    if (mode.is("hang") || mode.is("ignore") || replyTo == null || number % dropEvery == 0) {
      return null;
    }
    String replyTopic = new String(replyTo.value(), UTF_8);
    if (number % lateEvery == 0) {
      CompletableFuture.delayedExecutor(late, MILLISECONDS)
          .execute(() -> replyLate(request, replyTopic));
      return null;
    }
    return MessageBuilder.withPayload(BODY).setHeader(KafkaHeaders.TOPIC, replyTopic).build();
  }

  /** By hand, because Spring would hold back the commit until an asynchronous reply is sent. */
  private void replyLate(ConsumerRecord<byte[], byte[]> request, String replyTopic) {
    Header wanted = request.headers().lastHeader(KafkaHeaders.REPLY_PARTITION);
    Integer partition = wanted == null ? null : ByteBuffer.wrap(wanted.value()).getInt();
    var reply = new ProducerRecord<byte[], byte[]>(replyTopic, partition, null, BODY);
    request.headers().headers(correlationHeader).forEach(reply.headers()::add);
    if (stopped.getCount() > 0) {
      template.send(reply);
    }
  }
}
