package workload;

import com.rabbitmq.client.amqp.Connection;
import com.rabbitmq.client.amqp.ConsumerBuilder;
import com.rabbitmq.client.amqp.Environment;
import com.rabbitmq.client.amqp.Message;
import com.rabbitmq.client.amqp.Publisher;
import com.rabbitmq.client.amqp.impl.AmqpEnvironmentBuilder;
import com.rabbitmq.qpid.protonj2.client.transport.Transport;
import java.lang.reflect.Field;
import java.time.Duration;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;

/** AMQP 1.0, through RabbitMQ's own client. */
final class Amqp10Link implements Link {
  private static final String QUEUES = "/queues/";
  private static final int MOST_UNSETTLED = 1_000_000;
  private static final Environment ENVIRONMENT = new AmqpEnvironmentBuilder().build();

  private final Connection connection;
  private final Publisher publisher;
  private final Semaphore unsettled = new Semaphore(MOST_UNSETTLED);

  Amqp10Link(String name, Endpoint endpoint) {
    connection =
        ENVIRONMENT
            .connectionBuilder()
            .name(name)
            .host(Endpoint.HOST)
            .port(endpoint.port())
            .virtualHost(endpoint.vhost())
            .username(endpoint.user())
            .password(endpoint.password())
            .recovery()
            .activated(false)
            .connectionBuilder()
            .build();
    publisher = connection.publisherBuilder().build();
  }

  @Override
  public String declareExclusiveQueue() {
    return connection.management().queue().exclusive(true).autoDelete(true).declare().name();
  }

  @Override
  public void consume(String queue, int prefetch, Receiver receiver) {
    ConsumerBuilder builder = connection.consumerBuilder().queue(queue);
    if (prefetch > 0) {
      builder.initialCredits(prefetch);
    }
    builder
        .messageHandler(
            (context, message) ->
                receiver.receive(
                    new Delivery(
                        read(message), context::accept, context::discard, context::requeue)))
        .build();
  }

  @Override
  public void publish(String exchange, String key, Letter letter) throws InterruptedException {
    Message message = publisher.message(letter.body()).durable(false);
    if (exchange.isEmpty()) {
      message.toAddress().queue(key).message();
    } else {
      message.toAddress().exchange(exchange).key(key).message();
    }
    if (letter.replyTo() != null) {
      message.replyToAddress().queue(letter.replyTo()).message();
    }
    if (letter.messageId() != null) {
      message.messageId(letter.messageId());
    }
    if (letter.correlationId() != null) {
      message.correlationId(letter.correlationId());
    }
    if (letter.sequence() != null) {
      message.property(Letter.SEQUENCE, letter.sequence());
    }
    if (letter.traceparent() != null) {
      message.property(Letter.TRACEPARENT, letter.traceparent());
    }
    if (letter.ttl() != null) {
      message.ttl(Duration.ofMillis(letter.ttl()));
    }
    unsettled.acquire();
    publisher.publish(message, outcome -> unsettled.release());
  }

  @Override
  public void flush() throws InterruptedException, TimeoutException {
    if (!unsettled.tryAcquire(MOST_UNSETTLED, 60, TimeUnit.SECONDS)) {
      throw new TimeoutException("the broker has not settled every message");
    }
    unsettled.release(MOST_UNSETTLED);
  }

  @Override
  public void drop() throws Exception {
    // The client has no public way to its socket.
    ((Transport) field(field(connection, "nativeConnection"), "transport")).close();
  }

  @Override
  public void close() {
    connection.close();
  }

  private static Object field(Object owner, String name) throws ReflectiveOperationException {
    Field field = owner.getClass().getDeclaredField(name);
    field.setAccessible(true);
    return field.get(owner);
  }

  private static Letter read(Message message) {
    String replyTo = message.replyTo();
    if (replyTo != null && replyTo.startsWith(QUEUES)) {
      replyTo = Command.decode(replyTo.substring(QUEUES.length()));
    }
    return Letter.received(
        message.messageId(), message.correlationId(), replyTo, message.property(Letter.SEQUENCE));
  }
}
