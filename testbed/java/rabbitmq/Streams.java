package workload;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.SECONDS;

import com.rabbitmq.stream.Address;
import com.rabbitmq.stream.Environment;
import com.rabbitmq.stream.EnvironmentBuilder;
import com.rabbitmq.stream.Message;
import com.rabbitmq.stream.OffsetSpecification;
import com.rabbitmq.stream.Producer;
import com.rabbitmq.stream.ProducerBuilder;
import com.rabbitmq.stream.Properties;
import com.rabbitmq.stream.compression.Compression;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeoutException;

/** The verbs that write and read a stream over the Stream protocol. */
final class Streams {
  static final String FILL_KEYS = "stream port balancer count from sub-entry-size compression";

  private Streams() {}

  static EnvironmentBuilder environment(Command command, Endpoint endpoint) {
    Command.require(command.has("port"), command.verb() + " needs port=, a stream port");
    EnvironmentBuilder builder =
        Environment.builder()
            .host(Endpoint.HOST)
            .port(endpoint.port())
            .virtualHost(endpoint.vhost())
            .username(endpoint.user())
            .password(endpoint.password());
    if (command.flag("balancer", false)) {
      builder.addressResolver(advertised -> new Address(Endpoint.HOST, endpoint.port()));
    }
    return builder;
  }

  static Map<String, Object> fill(Command command, Endpoint endpoint) throws Exception {
    int from = command.integer("from", 0, 0);
    int count = command.integer("count", 1, 0);
    try (Environment environment = environment(command, endpoint).build()) {
      ProducerBuilder builder =
          environment
              .producerBuilder()
              .stream(command.text("stream"))
              .subEntrySize(command.integer("sub-entry-size", 1, 1));
      if (command.choice("compression", "none", "gzip").is("gzip")) {
        builder.compression(Compression.GZIP);
      }
      Producer producer = builder.build();
      BlockingQueue<Boolean> confirms = new LinkedBlockingQueue<>();
      for (int n = from; n < from + count; n++) {
        producer.send(message(producer, n), status -> confirms.add(status.isConfirmed()));
      }
      if (take(confirms, count, "confirms").contains(false)) {
        throw new IllegalStateException("the broker did not confirm every message");
      }
    }
    return Json.object("sent", count, "confirmed", count);
  }

  static Map<String, Object> read(Command command, Endpoint endpoint) throws Exception {
    int count = command.integer("count", 1, 0);
    BlockingQueue<Object> arrived = new LinkedBlockingQueue<>();
    try (Environment environment = environment(command, endpoint).build()) {
      environment
          .consumerBuilder()
          .stream(command.text("stream"))
          .offset(OffsetSpecification.first())
          .messageHandler((context, message) -> arrived.add(describe(context.offset(), message)))
          .build();
      return Json.object("messages", take(arrived, count, "messages"));
    }
  }

  private static <T> List<T> take(BlockingQueue<T> source, int count, String what)
      throws InterruptedException, TimeoutException {
    List<T> taken = new ArrayList<>();
    while (taken.size() < count) {
      T next = source.poll(30, SECONDS);
      if (next == null) {
        throw new TimeoutException("only %d of %d %s came".formatted(taken.size(), count, what));
      }
      taken.add(next);
    }
    return taken;
  }

  private static Message message(Producer producer, int n) {
    return producer
        .messageBuilder()
        .properties()
        .messageId("m-" + n)
        .correlationId("c-" + n)
        .contentType("text/plain")
        .messageBuilder()
        .applicationProperties()
        .entry("n", n)
        .entry("aString", "\u043e\u0447 \ud83d\ude00")
        .entry("aBoolean", true)
        .entry("aLong", Long.MAX_VALUE)
        .entry("aDouble", Math.PI)
        .entry("aByteArray", new byte[] {0, 1, -1})
        .messageBuilder()
        .addData(("message " + n).getBytes(UTF_8))
        .build();
  }

  private static Map<String, Object> describe(long offset, Message message) {
    Properties set = message.getProperties();
    return Json.object(
        "offset", offset,
        "body", message.getBody() == null ? null : Bytes.textOrChecksum(message.getBodyAsBinary()),
        "messageId", set == null ? null : Objects.toString(set.getMessageId(), null),
        "correlationId", set == null ? null : Objects.toString(set.getCorrelationId(), null),
        "contentType", set == null ? null : set.getContentType(),
        "properties", Values.describeAll(message.getApplicationProperties()));
  }
}
