package workload;

import javax.jms.JMSException;
import javax.jms.Message;
import org.apache.activemq.artemis.jms.client.ActiveMQMessage;

/** Message fields that the three clients treat differently. */
final class Messages {
  private Messages() {}

  /** Also accepts names such as {@code x-request-id}, which Core's JMS layer refuses. */
  static void setProperty(Message message, String name, String value) throws JMSException {
    if (message instanceof ActiveMQMessage core) {
      core.getCoreMessage().putStringProperty(name, value);
    } else {
      message.setStringProperty(name, value);
    }
  }

  /** Bytes for a binary id on Core, otherwise text. Qpid's text form keeps the id's type. */
  static Object correlationId(Message message) throws JMSException {
    if (message instanceof ActiveMQMessage core
        && core.getCoreMessage().getObjectProperty("JMSCorrelationID") instanceof byte[] bytes) {
      return bytes;
    }
    return message.getJMSCorrelationID();
  }

  /** The id that the sender saw. Core's own view of a converted message is another one. */
  static String sendersId(Message message) throws JMSException {
    for (String property : new String[] {"NATIVE_MESSAGE_ID", "__HDR_MESSAGE_ID"}) {
      if (message.getObjectProperty(property) instanceof String id) {
        return id;
      }
    }
    return message.getJMSMessageID();
  }
}
