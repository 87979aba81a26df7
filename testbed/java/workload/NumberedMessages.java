package workload;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import javax.jms.Connection;
import javax.jms.Message;
import javax.jms.MessageProducer;
import javax.jms.Session;
import org.apache.activemq.artemis.api.core.ActiveMQException;
import org.apache.activemq.artemis.api.core.SimpleString;
import org.apache.activemq.artemis.api.core.client.ActiveMQClient;
import org.apache.activemq.artemis.api.core.client.ClientConsumer;
import org.apache.activemq.artemis.api.core.client.ClientMessage;
import org.apache.activemq.artemis.api.core.client.ClientSession;
import org.apache.activemq.artemis.api.core.client.ServerLocator;
import org.apache.activemq.artemis.jms.client.ActiveMQMessage;
import org.apache.activemq.artemis.utils.UUID;

/** Numbered messages, sent in any protocol and read over Core, which shows the broker's own ids. */
// The factories that replace the deprecated constructors are missing from the clients of Artemis 2.18.
@SuppressWarnings({"deprecation", "removal"})
final class NumberedMessages extends Numbered {
  private static final int SHARED_IDS = 5;

  private final Endpoint broker;

  NumberedMessages(Endpoint broker) {
    this.broker = broker;
  }

  @Override
  void put(Command command) throws Exception {
    command.allowing("address topic from count padding colour protocol ids");
    String address = command.text("address");
    Command.Choice ids = command.choice("ids", "unique", "none", "shared");
    try (Connection connection = broker.with(command).connect(Endpoint.Tuning.DEFAULT)) {
      Session session = connection.createSession(true, Session.SESSION_TRANSACTED);
      boolean isTopic = command.flag("topic", false);
      MessageProducer producer =
          session.createProducer(
              isTopic ? session.createTopic(address) : session.createQueue(address));
      producer.setDisableMessageID(!ids.is("unique"));
      for (int number : numbers(command)) {
        Message message = session.createTextMessage(body(command, number));
        message.setStringProperty("colour", command.text("colour", "none"));
        if (ids.is("shared")) {
          byte[] id = new byte[16];
          Arrays.fill(id, (byte) (1 + number % SHARED_IDS));
          ((ActiveMQMessage) message).getCoreMessage().setUserID(new UUID(UUID.TYPE_TIME_BASED, id));
        }
        producer.send(message);
      }
      session.commit();
    }
  }

  @Override
  List<Map<String, Object>> list(List<String> queues) throws Exception {
    List<Map<String, Object>> rows = new ArrayList<>();
    try (ServerLocator locator = locator();
        ClientSession session = session(locator)) {
      for (String queue : queues) {
        long count = count(session, queue);
        try (ClientConsumer browser = session.createConsumer(queue, true)) {
          // The broker does not announce the end, and counts messages that a browser is not shown.
          for (long seen = 0; seen < count; seen++) {
            ClientMessage message = browser.receive(2000);
            if (message == null) {
              break;
            }
            rows.add(describe(queue, message));
          }
        }
      }
    }
    return rows;
  }

  @Override
  Reader open(Command command, int prefetch) throws Exception {
    String queue = command.text("queue");
    // With no buffer, a rollback counts against the message in hand and no other.
    ServerLocator locator = locator().setConsumerWindowSize(0);
    ClientSession session = session(locator);
    ClientConsumer consumer = session.createConsumer(queue);
    return new Reader() {
      @Override
      public Map<String, Object> next() throws ActiveMQException {
        ClientMessage message = consumer.receive(200);
        return message == null ? null : describe(queue, message.acknowledge());
      }

      @Override
      public void accept() throws ActiveMQException {
        session.commit();
      }

      @Override
      public void fail() throws ActiveMQException {
        session.rollback();
      }

      @Override
      public boolean isDrained() throws ActiveMQException {
        return count(session, queue) == 0;
      }

      @Override
      public void close() throws ActiveMQException {
        try (locator) {
          session.close();
        }
      }
    };
  }

  private ServerLocator locator() throws Exception {
    return ActiveMQClient.createServerLocator("tcp://" + broker.address());
  }

  /** Its acknowledgements count once they are committed. */
  private ClientSession session(ServerLocator locator) throws Exception {
    return locator
        .createSessionFactory()
        .createSession(broker.user(), broker.password(), false, true, false, false, 0)
        .start();
  }

  private static long count(ClientSession session, String queue) throws ActiveMQException {
    return session.queueQuery(new SimpleString(queue)).getMessageCount();
  }

  private static Map<String, Object> describe(String queue, ClientMessage message) {
    String body = String.valueOf(message.getBodyBuffer().readNullableSimpleString());
    return row(queue, body, Long.toString(message.getMessageID()));
  }
}
