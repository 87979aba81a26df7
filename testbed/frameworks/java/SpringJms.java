package workload;

import jakarta.jms.ConnectionFactory;
import jakarta.jms.JMSException;
import jakarta.jms.Message;
import java.util.Map;
import java.util.concurrent.atomic.AtomicReference;
import org.apache.activemq.artemis.jms.client.ActiveMQConnectionFactory;
import org.springframework.jms.annotation.EnableJms;
import org.springframework.jms.annotation.JmsListener;
import org.springframework.jms.config.DefaultJmsListenerContainerFactory;
import org.springframework.jms.connection.CachingConnectionFactory;
import org.springframework.jms.core.JmsTemplate;
import org.springframework.jms.core.MessageCreator;

/** JmsTemplate and a listener, as Spring Boot sets them up. One that throws sends no reply. */
final class SpringJms {
  private SpringJms() {}

  @EnableJms
  static class Listener {
    @JmsListener(destination = "${queue}")
    public String respond(String kind) throws InterruptedException {
      return Plan.respond(kind);
    }
  }

  public static void main(String[] words) throws Exception {
    Plan.haltOnFailure();
    Options options = Options.parse(words);
    String queue = options.prefix() + "jms.quote";
    ConnectionFactory artemis =
        new ActiveMQConnectionFactory("tcp://" + options.address(), "admin", "admin");

    var containers = new DefaultJmsListenerContainerFactory();
    containers.setConnectionFactory(artemis);
    containers.setSessionTransacted(true);
    SpringContext.start(Listener.class, queue, Map.of("jmsListenerContainerFactory", containers));

    var template = new JmsTemplate(new CachingConnectionFactory(artemis));
    template.setReceiveTimeout(Plan.TIMEOUT_MS);
    Plan.run(queue, call -> make(call, template, queue));
  }

  private static void make(Call call, JmsTemplate template, String queue) throws JMSException {
    var request = new AtomicReference<Message>();
    MessageCreator creator =
        session -> {
          request.set(session.createTextMessage(call.kind));
          return request.get();
        };
    if (call.isOneWay()) {
      template.send(queue, creator);
    } else if (template.sendAndReceive(queue, creator) == null) {
      call.timedOut();
    }
    // The template sets no correlation id, and the reply quotes this one.
    call.correlationId = request.get().getJMSMessageID();
  }
}
