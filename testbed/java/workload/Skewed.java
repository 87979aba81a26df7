package workload;

import javax.jms.BytesMessage;
import javax.jms.JMSException;
import javax.jms.Session;
import javax.jms.TextMessage;
import org.apache.activemq.artemis.jms.client.ActiveMQBytesMessage;
import org.apache.activemq.artemis.jms.client.ActiveMQSession;
import org.apache.activemq.artemis.jms.client.ActiveMQTextMessage;

/**
 * Core messages from a wrong clock. The producer overwrites both times as it sends, so the shift
 * has to sit in the setters.
 */
final class Skewed {
  private Skewed() {}

  static TextMessage text(Session session, long skew) {
    return new ActiveMQTextMessage(((ActiveMQSession) session).getCoreSession()) {
      @Override
      public void setJMSTimestamp(long time) throws JMSException {
        super.setJMSTimestamp(shift(time, skew));
      }

      @Override
      public void setJMSExpiration(long time) throws JMSException {
        super.setJMSExpiration(shift(time, skew));
      }
    };
  }

  static BytesMessage bytes(Session session, long skew) {
    return new ActiveMQBytesMessage(((ActiveMQSession) session).getCoreSession()) {
      @Override
      public void setJMSTimestamp(long time) throws JMSException {
        super.setJMSTimestamp(shift(time, skew));
      }

      @Override
      public void setJMSExpiration(long time) throws JMSException {
        super.setJMSExpiration(shift(time, skew));
      }
    };
  }

  /** Zero means "not set". */
  private static long shift(long time, long skew) {
    return time == 0 ? 0 : time + skew;
  }
}
