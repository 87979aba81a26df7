package workload;

import java.util.ArrayList;
import java.util.Collections;
import java.util.Enumeration;
import java.util.List;
import java.util.Map;
import javax.jms.BytesMessage;
import javax.jms.Connection;
import javax.jms.JMSException;
import javax.jms.MapMessage;
import javax.jms.Message;
import javax.jms.MessageProducer;
import javax.jms.Session;
import javax.jms.StreamMessage;
import javax.jms.TextMessage;

/** The verbs that write and read one-way messages for what is in them. */
final class Contents {
  static final String FILL_KEYS =
      "queue count from size text shape headers typed topic group ids protocol port";
  private static final int PER_COMMIT = 1000;

  private Contents() {}

  static Map<String, Object> fill(Command command, Endpoint endpoint) throws JMSException {
    String name = command.text("queue");
    int from = command.integer("from", 0, 0);
    int count = command.integer("count", 1, 0);
    try (Connection connection = endpoint.connect(Endpoint.Tuning.DEFAULT)) {
      Session session = connection.createSession(true, Session.SESSION_TRANSACTED);
      MessageProducer producer =
          session.createProducer(
              command.flag("topic", false) ? session.createTopic(name) : session.createQueue(name));
      producer.setDisableMessageID(!command.flag("ids", true));
      for (int n = from; n < from + count; n++) {
        Message message = withBody(command, session, n);
        message.setIntProperty("n", n);
        if (command.has("headers")) {
          for (String header : command.text("headers").replace("{n}", "" + n).split(",")) {
            String[] pair = header.split(":", 2);
            message.setStringProperty(pair[0], pair[1]);
          }
        }
        if (command.has("group")) {
          message.setStringProperty("JMSXGroupID", command.text("group"));
        }
        if (command.flag("typed", false)) {
          addEachType(message);
        }
        producer.send(message);
        if (n % PER_COMMIT == PER_COMMIT - 1) {
          session.commit();
        }
      }
      session.commit();
    }
    return Json.object("sent", count);
  }

  static Map<String, Object> inspect(Command command, Endpoint endpoint) throws JMSException {
    List<Object> messages = new ArrayList<>();
    try (Connection connection = endpoint.connect(Endpoint.Tuning.DEFAULT)) {
      Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
      Enumeration<?> browsed =
          session.createBrowser(session.createQueue(command.text("queue"))).getEnumeration();
      while (browsed.hasMoreElements()) {
        messages.add(describe((Message) browsed.nextElement()));
      }
    }
    return Json.object("messages", messages);
  }

  private static Message withBody(Command command, Session session, int n) throws JMSException {
    if (command.has("size")) {
      return bytes(session, command.integer("size", 0, 0));
    }
    String text = command.text("text", "letter {n}").replace("{n}", "" + n);
    var shape = command.choice("shape", "text", "map", "stream", "object");
    if (shape.is("map")) {
      MapMessage map = session.createMapMessage();
      map.setString("text", text);
      map.setLong("n", n);
      return map;
    }
    if (shape.is("stream")) {
      StreamMessage stream = session.createStreamMessage();
      stream.writeString(text);
      stream.writeLong(n);
      return stream;
    }
    return shape.is("object")
        ? session.createObjectMessage(new ArrayList<>(List.of(text)))
        : session.createTextMessage(text);
  }

  private static Message bytes(Session session, int size) throws JMSException {
    BytesMessage message = session.createBytesMessage();
    for (int i = 0; i < size; i++) {
      message.writeByte((byte) (i % 251));
    }
    return message;
  }

  private static void addEachType(Message message) throws JMSException {
    message.setBooleanProperty("aBoolean", true);
    message.setByteProperty("aByte", Byte.MIN_VALUE);
    message.setShortProperty("aShort", Short.MIN_VALUE);
    message.setLongProperty("aLong", Long.MAX_VALUE);
    message.setFloatProperty("aFloat", 0.1f);
    message.setDoubleProperty("aDouble", Math.PI);
    message.setStringProperty("aString", "\u043e\u0447 \ud83d\ude00");
    message.setStringProperty("aNull", null);
  }

  private static Map<String, Object> describe(Message message) throws JMSException {
    Map<String, Object> properties = Json.object();
    for (Object name : Collections.list((Enumeration<?>) message.getPropertyNames())) {
      Object value = message.getObjectProperty((String) name);
      String text = value instanceof byte[] raw ? Bytes.checksum(raw) : String.valueOf(value);
      properties.put(
          (String) name, value == null ? null : value.getClass().getSimpleName() + " " + text);
    }
    String body = message instanceof TextMessage text ? text.getText() : null;
    if (message instanceof BytesMessage bytes) {
      byte[] raw = new byte[(int) bytes.getBodyLength()];
      bytes.readBytes(raw);
      body = Bytes.checksum(raw);
    }
    return Json.object(
        "messageId", message.getJMSMessageID(), "body", body, "properties", properties);
  }
}
