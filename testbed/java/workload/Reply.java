package workload;

import javax.jms.Destination;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.MessageProducer;
import javax.jms.Session;

/** What a reply needs from its request, in a form that can wait or change threads. */
record Reply(
    Destination to,
    int deliveryMode,
    String sequence,
    Object correlationId,
    String header,
    String headerValue) {

  static Reply to(Destination queue, Message request, Command.Choice correlate)
      throws JMSException {
    Object correlationId =
        switch (correlate.kind()) {
          case "message-id" -> request.getJMSMessageID();
          case "correlation-id" -> Messages.correlationId(request);
          default -> null;
        };
    String header = correlate.argument();
    return new Reply(
        queue,
        request.getJMSDeliveryMode(),
        request.getStringProperty(Ledger.SEQUENCE),
        correlationId,
        header,
        header == null ? null : request.getStringProperty(header));
  }

  void send(Session session, MessageProducer producer, Ledger ledger) throws JMSException {
    Message message = session.createTextMessage("reply");
    if (correlationId instanceof byte[] bytes) {
      message.setJMSCorrelationIDAsBytes(bytes);
    } else if (correlationId instanceof String text) {
      message.setJMSCorrelationID(text);
    }
    if (headerValue != null) {
      Messages.setProperty(message, header, headerValue);
    }
    long now = System.currentTimeMillis();
    if (sequence != null) {
      message.setStringProperty(Ledger.SEQUENCE, sequence);
      message.setLongProperty(Ledger.REPLIED_AT, now);
    }
    producer.send(to, message, deliveryMode, Message.DEFAULT_PRIORITY, 0);
    Request request = ledger.find(sequence);
    if (request != null) {
      request.replied(now);
    }
  }
}
