package workload;

import java.util.ArrayList;
import java.util.Enumeration;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import javax.jms.Connection;
import javax.jms.DeliveryMode;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.MessageProducer;
import javax.jms.Queue;
import javax.jms.Session;

/** The verbs that act on a queue through a connection that lasts for the one command. */
final class Queues {
  private Queues() {}

  static Map<String, Object> queue(Command command, Endpoint endpoint) throws Exception {
    String name = command.text("name");
    boolean create = command.flag("create", false);
    boolean purge = command.flag("purge-on-no-consumers", false);
    try (Management management = new Management(endpoint)) {
      if (create) {
        management.createQueue(name);
      }
      if (command.has("purge-on-no-consumers")) {
        management.setPurgeOnNoConsumers(name, purge);
      }
      return management.describe(name);
    }
  }

  static Map<String, Object> manage(Command command, Endpoint endpoint) throws Exception {
    String resource = command.text("resource");
    boolean reads = command.has("attribute");
    Command.require(reads != command.has("operation"), "manage needs operation= or attribute=");
    Command.require(!reads || !command.has("args"), "an attribute takes no args");
    try (Management management = new Management(endpoint)) {
      return Json.object(
          "result",
          reads
              ? management.attribute(resource, command.text("attribute"))
              : management.invoke(resource, command.text("operation"), command.text("args", "[]")));
    }
  }

  static Map<String, Object> reply(Command command, Endpoint endpoint) throws JMSException {
    String name = command.text("queue");
    long count = command.number("count", 1, 0);
    try (Connection connection = endpoint.connect(Endpoint.Tuning.DEFAULT)) {
      Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
      MessageProducer producer = session.createProducer(session.createQueue(name));
      producer.setDeliveryMode(DeliveryMode.NON_PERSISTENT);
      for (long i = 0; i < count; i++) {
        Message message = session.createTextMessage("reply");
        if (command.has("correlation")) {
          message.setJMSCorrelationID(command.text("correlation"));
        }
        producer.send(message);
      }
    }
    return Json.object("sent", count);
  }

  static Map<String, Object> browse(Command command, Endpoint endpoint) throws Exception {
    List<Object> messages = new ArrayList<>();
    try (Connection connection = endpoint.connect(Endpoint.Tuning.DEFAULT)) {
      Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
      Queue queue = existing(command.text("queue"), session, endpoint);
      Enumeration<?> browsed = session.createBrowser(queue).getEnumeration();
      while (browsed.hasMoreElements()) {
        messages.add(row((Message) browsed.nextElement()));
      }
    }
    return Json.object("messages", messages);
  }

  static Map<String, Object> drain(Command command, Endpoint endpoint) throws Exception {
    List<Object> messages = new ArrayList<>();
    try (Connection connection = endpoint.connect(Endpoint.Tuning.DEFAULT)) {
      Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
      MessageConsumer consumer =
          session.createConsumer(existing(command.text("queue"), session, endpoint));
      for (Message message = next(consumer); message != null; message = next(consumer)) {
        messages.add(row(message));
      }
    }
    return Json.object("messages", messages);
  }

  /** The first try asks the broker. The second gives it time to read a page from disk. */
  private static Message next(MessageConsumer consumer) throws JMSException {
    Message message = consumer.receiveNoWait();
    return message == null ? consumer.receive(250) : message;
  }

  /** Looking at a queue must not create it, as the JMS client would. */
  private static Queue existing(String name, Session session, Endpoint endpoint) throws Exception {
    try (Management management = new Management(endpoint)) {
      Command.require(management.exists(name), "no queue is named " + name);
    }
    return session.createQueue(name);
  }

  private static Map<String, Object> row(Message message) throws JMSException {
    Object correlationId = Messages.correlationId(message);
    return Json.object(
        "messageId", Messages.sendersId(message),
        "correlationId",
            correlationId instanceof byte[] bytes ? HexFormat.of().formatHex(bytes) : correlationId,
        "deliveryCount", message.getIntProperty("JMSXDeliveryCount"),
        "redelivered", message.getJMSRedelivered());
  }
}
