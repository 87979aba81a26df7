package workload;

import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import java.io.IOException;
import java.net.Socket;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.TimeoutException;

/** AMQP 0-9-1 on one channel, because direct reply-to must publish where it consumes. */
final class Amqp091Link implements Link {
  static final String DIRECT_REPLY_TO = "amq.rabbitmq.reply-to";

  private final Connection connection;
  private final Channel channel;
  private Socket socket;

  Amqp091Link(String name, Endpoint endpoint) throws IOException, TimeoutException {
    ConnectionFactory factory = endpoint.factory();
    factory.setSocketConfigurator(factory.getSocketConfigurator().andThen(made -> socket = made));
    connection = factory.newConnection(name);
    channel = connection.createChannel();
  }

  @Override
  public String declareExclusiveQueue() throws IOException {
    return channel.queueDeclare().getQueue();
  }

  @Override
  public void consume(String queue, int prefetch, Receiver receiver) throws IOException {
    boolean autoAck = queue.equals(DIRECT_REPLY_TO);
    channel.basicQos(prefetch);
    channel.basicConsume(
        queue,
        autoAck,
        (consumerTag, message) -> {
          long tag = message.getEnvelope().getDeliveryTag();
          Action ack = autoAck ? () -> {} : () -> channel.basicAck(tag, false);
          Action reject = () -> channel.basicReject(tag, false);
          Action requeue = () -> channel.basicReject(tag, true);
          receiver.receive(new Delivery(read(message.getProperties()), ack, reject, requeue));
        },
        consumerTag -> {});
  }

  @Override
  public void publish(String exchange, String key, Letter letter) throws IOException {
    Map<String, Object> headers = new HashMap<>();
    headers.put(Letter.SEQUENCE, letter.sequence());
    headers.put(Letter.TRACEPARENT, letter.traceparent());
    headers.values().removeIf(value -> value == null);
    AMQP.BasicProperties properties =
        new AMQP.BasicProperties.Builder()
            .messageId(letter.messageId())
            .correlationId(letter.correlationId())
            .replyTo(letter.replyTo())
            .expiration(letter.ttl() == null ? null : letter.ttl().toString())
            .headers(headers.isEmpty() ? null : headers)
            .build();
    channel.basicPublish(exchange, key, properties, letter.body());
  }

  @Override
  public void flush() throws IOException {
    // Any round trip will do, and this one leaves the consumers as they are.
    channel.basicQos(0);
  }

  @Override
  public void drop() throws IOException {
    socket.close();
  }

  @Override
  public void close() {
    connection.abort(Endpoint.CLOSE_TIMEOUT_MS);
  }

  private static Letter read(AMQP.BasicProperties properties) {
    Map<String, Object> headers = properties.getHeaders();
    return Letter.received(
        properties.getMessageId(),
        properties.getCorrelationId(),
        properties.getReplyTo(),
        headers == null ? null : headers.get(Letter.SEQUENCE));
  }
}
