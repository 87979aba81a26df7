package workload;

import java.util.List;
import java.util.Map;
import org.springframework.amqp.AmqpRemoteException;
import org.springframework.amqp.core.Queue;
import org.springframework.amqp.rabbit.annotation.EnableRabbit;
import org.springframework.amqp.rabbit.annotation.RabbitListener;
import org.springframework.amqp.rabbit.config.SimpleRabbitListenerContainerFactory;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.core.RabbitAdmin;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.support.converter.RemoteInvocationAwareMessageConverterAdapter;
import org.springframework.amqp.support.converter.SimpleMessageConverter;

/** RabbitTemplate, and a listener that returns its exceptions. */
final class SpringAmqp {
  private SpringAmqp() {}

  @EnableRabbit
  static class Listener {
    @RabbitListener(queues = "${queue}", returnExceptions = "true")
    public String respond(String kind) throws InterruptedException {
      return Plan.respond(kind);
    }
  }

  public static void main(String[] words) throws Exception {
    Plan.haltOnFailure();
    Options options = Options.parse(words);
    String queue = options.prefix() + "spring.quote";

    CachingConnectionFactory serving = connections(options);
    new RabbitAdmin(serving).declareQueue(new Queue(queue));
    var containers = new SimpleRabbitListenerContainerFactory();
    containers.setConnectionFactory(serving);
    SpringContext.start(
        Listener.class, queue, Map.of("rabbitListenerContainerFactory", containers));

    var template = new RabbitTemplate(connections(options));
    var converter = new SimpleMessageConverter();
    converter.setAllowedListPatterns(List.of("java.*", "org.springframework.amqp.*"));
    template.setMessageConverter(new RemoteInvocationAwareMessageConverterAdapter(converter));
    Plan.run(queue, call -> make(call, template, queue));
  }

  private static void make(Call call, RabbitTemplate template, String queue) {
    call.operation = queue;
    template.setBeforePublishPostProcessors(
        request -> {
          call.correlationId = request.getMessageProperties().getCorrelationId();
          return request;
        });
    try {
      if (call.isOneWay()) {
        template.convertAndSend(queue, call.kind);
      } else if (template.convertSendAndReceive(queue, call.kind) == null) {
        call.timedOut();
      }
    } catch (AmqpRemoteException failure) {
      call.failed(failure.getCause());
    }
  }

  private static CachingConnectionFactory connections(Options options) {
    var connections = new CachingConnectionFactory("127.0.0.1", options.port());
    connections.setVirtualHost(options.vhost());
    return connections;
  }
}
