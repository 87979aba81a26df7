package workload;

import org.apache.activemq.artemis.jms.client.ActiveMQConnectionFactory;
import org.apache.camel.CamelContext;
import org.apache.camel.Exchange;
import org.apache.camel.ExchangePattern;
import org.apache.camel.ExchangeTimedOutException;
import org.apache.camel.ProducerTemplate;
import org.apache.camel.builder.RouteBuilder;
import org.apache.camel.component.jms.JmsComponent;
import org.apache.camel.impl.DefaultCamelContext;
import org.springframework.jms.connection.CachingConnectionFactory;

/** Camel's jms component. A route that throws sends no reply, unless it transfers exceptions. */
final class CamelJms {
  private static volatile String lastId;

  private CamelJms() {}

  public static void main(String[] words) throws Exception {
    Plan.haltOnFailure();
    Options options = Options.parse(words);
    String queue = options.prefix() + "camel.quote";
    String transfer =
        options.transferException() ? "&transferException=true&objectMessageEnabled=true" : "";
    String endpoint = "jms:queue:" + queue + "?requestTimeout=" + Plan.TIMEOUT_MS + transfer;

    var artemis = new ActiveMQConnectionFactory("tcp://" + options.address(), "admin", "admin");
    CamelContext camel = new DefaultCamelContext();
    camel.addComponent(
        "jms", JmsComponent.jmsComponentAutoAcknowledge(new CachingConnectionFactory(artemis)));
    RouteBuilder.addRoutes(camel, routes -> routes.from(endpoint).process(CamelJms::respond));
    camel.start();

    ProducerTemplate template = camel.createProducerTemplate();
    Plan.run(queue, call -> make(call, template, endpoint));
  }

  private static void respond(Exchange exchange) throws InterruptedException {
    // A caller that gets no reply is never told the id that Camel chose.
    lastId = exchange.getIn().getHeader("JMSCorrelationID", String.class);
    String reply = Plan.respond(exchange.getIn().getBody(String.class));
    if (reply == null) {
      exchange.setPattern(ExchangePattern.InOnly);
    }
    exchange.getMessage().setBody(reply);
  }

  private static void make(Call call, ProducerTemplate template, String endpoint) {
    if (call.isOneWay()) {
      template.sendBody(endpoint, call.kind);
      return;
    }
    lastId = null;
    Exception failure =
        template.request(endpoint, request -> request.getIn().setBody(call.kind)).getException();
    if (failure instanceof ExchangeTimedOutException) {
      call.timedOut();
    } else if (failure != null) {
      call.failed(failure);
    }
    call.correlationId = lastId;
  }
}
