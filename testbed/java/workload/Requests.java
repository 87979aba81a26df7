package workload;

import static java.nio.charset.StandardCharsets.US_ASCII;

import java.util.HexFormat;
import java.util.UUID;
import java.util.concurrent.ThreadLocalRandom;
import javax.jms.BytesMessage;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.Session;
import javax.jms.TextMessage;

/** Builds the messages of one {@code send} command. */
final class Requests {
  /** The ids put on one message, each null if it has none. */
  record Labels(String correlationId, String traceId, String parentSpanId) {}

  private final Protocol protocol;
  private final Command.Choice correlation;
  private final Command.Choice trace;
  private final String header;
  private final boolean duplicateId;
  private final long skew;
  private final byte[] bytes;
  private final String text;

  Requests(Command command, Protocol protocol) {
    this.protocol = protocol;
    correlation = command.choice("correlation", "none", "unique", "binary", "fixed:TEXT");
    trace = command.choice("trace", "none", "sampled", "unsampled");
    header = command.has("header") ? command.text("header") : null;
    duplicateId = command.flag("duplicate-id", false);
    skew = command.number("skew", 0, Long.MIN_VALUE);
    Command.require(skew == 0 || protocol == Protocol.CORE, "skew needs a Core caller");

    boolean textual = command.choice("body", "text", "bytes").is("text");
    bytes = new byte[command.integer("size", 256, 0)];
    for (int i = 0; i < bytes.length; i++) {
      bytes[i] = (byte) (textual ? 'a' + i % 26 : i % 251);
    }
    text = textual ? new String(bytes, US_ASCII) : null;
  }

  Message create(Session session) throws JMSException {
    if (text != null) {
      TextMessage message = skew == 0 ? session.createTextMessage() : Skewed.text(session, skew);
      message.setText(text);
      return message;
    }
    BytesMessage message = skew == 0 ? session.createBytesMessage() : Skewed.bytes(session, skew);
    message.writeBytes(bytes);
    return message;
  }

  Labels label(Message message) throws JMSException {
    if (header != null) {
      Messages.setProperty(message, header, UUID.randomUUID().toString());
    }
    if (duplicateId) {
      Messages.setProperty(message, "_AMQ_DUPL_ID", UUID.randomUUID().toString());
    }
    String correlationId = correlate(message);
    if (trace.is("none")) {
      return new Labels(correlationId, null, null);
    }
    String traceId = randomHex(16);
    String spanId = randomHex(8);
    String flags = trace.is("sampled") ? "01" : "00";
    message.setStringProperty("traceparent", String.join("-", "00", traceId, spanId, flags));
    return new Labels(correlationId, traceId, spanId);
  }

  private String correlate(Message message) throws JMSException {
    if (correlation.is("none")) {
      return null;
    }
    if (correlation.is("binary")) {
      // 0xff is in no UTF-8 text. OpenWire carries only text, so there the digits are the bytes.
      String hex = "ff" + randomHex(15);
      message.setJMSCorrelationIDAsBytes(
          protocol == Protocol.OPENWIRE ? hex.getBytes(US_ASCII) : HexFormat.of().parseHex(hex));
      return hex;
    }
    String id = correlation.is("fixed") ? correlation.argument() : UUID.randomUUID().toString();
    message.setJMSCorrelationID(id);
    return id;
  }

  private static String randomHex(int length) {
    byte[] random = new byte[length];
    ThreadLocalRandom.current().nextBytes(random);
    return HexFormat.of().formatHex(random);
  }
}
