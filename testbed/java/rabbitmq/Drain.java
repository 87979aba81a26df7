package workload;

import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Delivery;
import java.util.ArrayList;
import java.util.Date;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;

/** One {@code drain} command: consumes a queue, and says what was in it. */
final class Drain implements Endpoint.Work {
  private final String queue;
  private final boolean bodies;

  Drain(Command command) {
    queue = command.text("queue");
    bodies = command.flag("bodies", true);
  }

  @Override
  public Map<String, Object> on(Channel channel) throws Exception {
    int expected = channel.queueDeclarePassive(queue).getMessageCount();
    BlockingQueue<Delivery> arrived = new LinkedBlockingQueue<>();
    channel.basicQos(1000);
    channel.basicConsume(queue, false, (tag, delivery) -> arrived.add(delivery), tag -> {});
    List<Object> taken = new ArrayList<>();
    while (true) {
      // Fewer than expected may come, since messages expire.
      Delivery next = arrived.poll(taken.size() < expected ? 3000 : 100, TimeUnit.MILLISECONDS);
      if (next != null) {
        taken.add(bodies ? describe(next) : number(next));
        channel.basicAck(next.getEnvelope().getDeliveryTag(), false);
      } else if (channel.queueDeclarePassive(queue).getMessageCount() == 0 && arrived.isEmpty()) {
        return Json.object(bodies ? "messages" : "numbers", taken);
      }
    }
  }

  private static Object number(Delivery delivery) {
    Map<String, Object> headers = delivery.getProperties().getHeaders();
    return headers != null && headers.get("n") instanceof Number n ? n : null;
  }

  private static Map<String, Object> describe(Delivery delivery) {
    return Json.object(
        "exchange", delivery.getEnvelope().getExchange(),
        "routingKey", delivery.getEnvelope().getRoutingKey(),
        "redelivered", delivery.getEnvelope().isRedeliver(),
        "body", Bytes.textOrChecksum(delivery.getBody()),
        "properties", describe(delivery.getProperties()),
        "headers", Values.describeAll(delivery.getProperties().getHeaders()));
  }

  private static Map<String, Object> describe(AMQP.BasicProperties properties) {
    Date timestamp = properties.getTimestamp();
    Map<String, Object> set =
        Json.object(
            "content_type", properties.getContentType(),
            "content_encoding", properties.getContentEncoding(),
            "delivery_mode", properties.getDeliveryMode(),
            "priority", properties.getPriority(),
            "correlation_id", properties.getCorrelationId(),
            "reply_to", properties.getReplyTo(),
            "expiration", properties.getExpiration(),
            "message_id", properties.getMessageId(),
            "timestamp", timestamp == null ? null : timestamp.getTime() / 1000,
            "type", properties.getType(),
            "user_id", properties.getUserId(),
            "app_id", properties.getAppId(),
            "cluster_id", properties.getClusterId());
    set.values().removeIf(Objects::isNull);
    set.replaceAll((name, value) -> value.toString());
    return set;
  }
}
