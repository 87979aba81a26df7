package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.Delivery;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;

/** Numbered messages over AMQP 0-9-1. */
final class NumberedMessages extends Numbered {
  private static final long LIST_PATIENCE_MS = 3000;

  private final Endpoint endpoint;
  // Giving messages back would count against a delivery limit, so listed ones are kept.
  private final Map<String, QueueReader> listed = new HashMap<>();
  private Connection connection;

  NumberedMessages(Endpoint endpoint) {
    this.endpoint = endpoint;
  }

  @Override
  void put(Command command) throws Exception {
    command.allowing("exchange key from count padding colour ttl");
    try (Channel channel = connection().createChannel()) {
      channel.confirmSelect();
      for (int number : numbers(command)) {
        AMQP.BasicProperties properties =
            new AMQP.BasicProperties.Builder()
                .deliveryMode(2)
                .expiration(command.text("ttl", null))
                .headers(Json.object("kind", "order", "colour", command.text("colour", "none")))
                .build();
        byte[] body = body(command, number).getBytes(UTF_8);
        channel.basicPublish(command.text("exchange", ""), command.text("key"), properties, body);
      }
      channel.waitForConfirmsOrDie(Worker.PATIENCE_MS);
    }
  }

  @Override
  List<Map<String, Object>> list(List<String> queues) throws Exception {
    List<Map<String, Object>> rows = new ArrayList<>();
    for (String queue : queues) {
      if (!listed.containsKey(queue)) {
        listed.put(queue, new QueueReader(queue, 0));
      }
      QueueReader reader = listed.get(queue);
      // Fewer may come than were counted, since messages expire.
      long deadline = System.currentTimeMillis() + LIST_PATIENCE_MS;
      while (reader.arrived.size() < reader.readyAtStart && System.currentTimeMillis() < deadline) {
        Thread.sleep(5);
      }
      reader.arrived.forEach(delivery -> rows.add(reader.describe(delivery)));
    }
    return rows;
  }

  @Override
  Reader open(Command command, int prefetch) throws Exception {
    return new QueueReader(command.text("queue"), prefetch);
  }

  @Override
  void acceptAndClose(Reader reader) throws Exception {
    // Otherwise the acknowledgement would bring further messages, which closing would return.
    ((QueueReader) reader).cancel();
    super.acceptAndClose(reader);
  }

  @Override
  void close() {
    super.close();
    if (connection != null) {
      connection.abort(Endpoint.CLOSE_TIMEOUT_MS);
    }
  }

  private Connection connection() throws Exception {
    if (connection == null || !connection.isOpen()) {
      connection = endpoint.factory().newConnection("numbered");
    }
    return connection;
  }

  private final class QueueReader implements Reader {
    final BlockingQueue<Delivery> arrived = new LinkedBlockingQueue<>();
    final int readyAtStart;
    private final String queue;
    private final Channel channel;
    private final String consumerTag;
    private long lastTag;

    QueueReader(String queue, int prefetch) throws Exception {
      this.queue = queue;
      channel = connection().createChannel();
      readyAtStart = ready();
      channel.basicQos(prefetch);
      consumerTag = channel.basicConsume(queue, false, (tag, it) -> arrived.add(it), tag -> {});
    }

    @Override
    public Map<String, Object> next() throws InterruptedException {
      Delivery delivery = arrived.poll(200, TimeUnit.MILLISECONDS);
      if (delivery == null) {
        return null;
      }
      lastTag = delivery.getEnvelope().getDeliveryTag();
      return describe(delivery);
    }

    @Override
    public void accept() throws Exception {
      channel.basicAck(lastTag, true);
    }

    @Override
    public void fail() throws Exception {
      channel.basicReject(lastTag, false);
    }

    @Override
    public boolean isDrained() throws Exception {
      return ready() == 0 && arrived.isEmpty();
    }

    @Override
    public void close() throws Exception {
      if (channel.isOpen()) {
        // After this round trip the queue has seen the last acknowledgement.
        ready();
        channel.close();
      }
    }

    void cancel() throws Exception {
      channel.basicCancel(consumerTag);
    }

    Map<String, Object> describe(Delivery delivery) {
      Map<String, Object> headers =
          Objects.requireNonNullElse(delivery.getProperties().getHeaders(), Map.of());
      String replays = Objects.toString(headers.get("x-brokerscope-replays"), "");
      Map<String, Object> row = row(queue, new String(delivery.getBody(), UTF_8), replays);
      row.put("key", delivery.getEnvelope().getRoutingKey());
      row.put("returns", headers.getOrDefault("x-delivery-count", 0));
      return row;
    }

    private int ready() throws Exception {
      return channel.queueDeclarePassive(queue).getMessageCount();
    }
  }
}
