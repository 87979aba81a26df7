package workload;

import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.GetResponse;
import com.rabbitmq.client.ShutdownSignalException;
import java.io.IOException;
import java.util.Map;

/** The small verbs that act on one queue. */
final class Queues {
  private Queues() {}

  static Map<String, Object> declare(Command command, Endpoint endpoint) throws Exception {
    Map<String, Object> arguments =
        Json.object("x-queue-type", command.choice("type", "classic", "quorum", "stream").kind());
    if (command.has("dead-letter")) {
      arguments.put("x-dead-letter-exchange", "");
      arguments.put("x-dead-letter-routing-key", command.text("dead-letter"));
    }
    return endpoint.onChannel(
        channel -> {
          channel.queueDeclare(command.text("queue"), true, false, false, arguments);
          return Map.of();
        });
  }

  static Map<String, Object> look(Command command, Endpoint endpoint) throws Exception {
    try {
      return endpoint.onChannel(
          channel -> {
            AMQP.Queue.DeclareOk queue = channel.queueDeclarePassive(command.text("name"));
            return Json.object(
                "exists", true,
                "ready", queue.getMessageCount(),
                "consumers", queue.getConsumerCount());
          });
    } catch (IOException e) {
      if (e.getCause() instanceof ShutdownSignalException signal
          && signal.getReason() instanceof AMQP.Channel.Close close
          && close.getReplyCode() == AMQP.NOT_FOUND) {
        return Json.object("exists", false);
      }
      throw e;
    }
  }

  /** One by one, because a consumer would take more than that and mark them as redelivered. */
  static Map<String, Object> reject(Command command, Endpoint endpoint) throws Exception {
    String queue = command.text("queue");
    int count = command.integer("count", 1, 0);
    return endpoint.onChannel(
        channel -> {
          for (int i = 0; i < count; i++) {
            channel.basicReject(take(channel, queue).getEnvelope().getDeliveryTag(), false);
          }
          // After this round trip the queue has seen the last rejection.
          channel.queueDeclarePassive(queue);
          return Json.object("rejected", count);
        });
  }

  private static GetResponse take(Channel channel, String queue) throws Exception {
    for (int attempt = 0; attempt < 500; attempt++) {
      GetResponse message = channel.basicGet(queue, false);
      if (message != null) {
        return message;
      }
      Thread.sleep(20);
    }
    throw new IllegalStateException(queue + " has too few messages");
  }
}
