package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.impl.LongStringHelper;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.math.BigDecimal;
import java.util.Date;
import java.util.List;
import java.util.Map;
import java.util.NavigableSet;
import java.util.TreeMap;
import java.util.TreeSet;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.zip.GZIPOutputStream;

/** One {@code fill} command: persistent one-way messages, with publisher confirms. */
final class Fill implements Endpoint.Work {
  static final String KEYS =
      "queue exchange count from size text gzip typed identical cc user-id ttl mandatory headers"
          + " port";
  private static final Date TIME = new Date(1_700_000_000_000L);

  private final String exchange;
  private final String queue;
  private final int from;
  private final int count;
  private final int size;
  private final String template;
  private final boolean gzip;
  private final boolean identical;
  private final boolean mandatory;
  private final AMQP.BasicProperties.Builder properties = new AMQP.BasicProperties.Builder();
  private final Map<String, Object> headers = new TreeMap<>();
  private final NavigableSet<Long> unconfirmed = new TreeSet<>();
  private int nacked;

  Fill(Command command, Endpoint endpoint) {
    exchange = command.text("exchange", "");
    queue = command.text("queue");
    from = command.integer("from", 0, 0);
    count = command.integer("count", 1, 0);
    size = command.integer("size", 0, 0);
    identical = command.flag("identical", false);
    template = command.text("text", identical ? "message" : "message {n}");
    gzip = command.flag("gzip", false);
    if (gzip) {
      properties.contentEncoding("gzip");
    }
    mandatory = command.flag("mandatory", false);
    properties.deliveryMode(2);
    if (command.flag("typed", false)) {
      addEachType();
    }
    if (command.flag("user-id", false)) {
      properties.userId(endpoint.user());
    }
    if (command.has("ttl")) {
      properties.expiration(Long.toString(command.number("ttl", 0, 0)));
    }
    if (command.has("cc")) {
      headers.put("CC", List.of(command.text("cc")));
    }
    if (command.has("headers")) {
      for (String header : command.text("headers").split(",")) {
        String[] pair = header.split(":", 2);
        Command.require(pair.length == 2, "headers must be NAME:TEXT,...");
        headers.put(Command.decode(pair[0]), Command.decode(pair[1]));
      }
    }
  }

  @Override
  public Map<String, Object> on(Channel channel) throws Exception {
    AtomicInteger returned = new AtomicInteger();
    channel.addReturnListener(message -> returned.incrementAndGet());
    channel.addConfirmListener(
        (tag, multiple) -> settle(tag, multiple, true),
        (tag, multiple) -> settle(tag, multiple, false));
    channel.confirmSelect();
    for (int n = from; n < from + count; n++) {
      if (!identical) {
        headers.put("n", n);
        properties.messageId("m-" + n);
      }
      properties.headers(headers.isEmpty() ? null : headers);
      synchronized (this) {
        unconfirmed.add(n - from + 1L);
      }
      channel.basicPublish(exchange, queue, mandatory, properties.build(), body(n));
    }
    int refused = awaitConfirms(channel);
    return Json.object(
        "sent", count, "confirmed", count - refused, "nacked", refused, "returned", returned.get());
  }

  private byte[] body(int n) throws IOException {
    String text = template.replace("{n}", "" + n);
    byte[] plain = (text + ".".repeat(Math.max(0, size - text.length()))).getBytes(UTF_8);
    if (!gzip) {
      return plain;
    }
    ByteArrayOutputStream compressed = new ByteArrayOutputStream();
    try (GZIPOutputStream stream = new GZIPOutputStream(compressed)) {
      stream.write(plain);
    }
    return compressed.toByteArray();
  }

  private synchronized void settle(long tag, boolean multiple, boolean accepted) {
    NavigableSet<Long> settled = unconfirmed.subSet(multiple ? 0 : tag, true, tag, true);
    nacked += accepted ? 0 : settled.size();
    settled.clear();
    notifyAll();
  }

  /** Returns how many were nacked. */
  private synchronized int awaitConfirms(Channel channel) throws Exception {
    long deadline = System.nanoTime() + TimeUnit.MINUTES.toNanos(2);
    while (!unconfirmed.isEmpty()) {
      if (!channel.isOpen()) {
        throw channel.getCloseReason();
      }
      if (System.nanoTime() > deadline) {
        throw new TimeoutException(unconfirmed.size() + " messages are not confirmed");
      }
      wait(100);
    }
    return nacked;
  }

  private void addEachType() {
    properties
        .contentType("text/plain")
        .contentEncoding("identity")
        .priority(3)
        .correlationId("a-correlation")
        .replyTo("a-reply-queue")
        .timestamp(TIME)
        .type("a-type")
        .appId("an-app")
        .clusterId("a-cluster");
    headers.putAll(
        Json.object(
            "aString", "\u043e\u0447 \ud83d\ude00",
            "aBinaryString", LongStringHelper.asLongString(new byte[] {-1, -2, 0, -128}),
            "aBoolean", true,
            "aByte", Byte.MIN_VALUE,
            "aShort", Short.MIN_VALUE,
            "anInt", Integer.MIN_VALUE,
            "aLong", Long.MAX_VALUE,
            "aFloat", 0.1f,
            "aDouble", Math.PI,
            "aDecimal", new BigDecimal("123.45"),
            "aTimestamp", TIME,
            "aByteArray", new byte[] {0, 1, -1},
            "aNull", null,
            "aTable", Json.object("inner", 7, "deeper", Json.object("text", "deep")),
            "anArray", List.of(1, "two", List.of(3L))));
  }
}
