package workload;

import java.util.List;
import java.util.Map;
import java.util.UUID;
import org.apache.activemq.artemis.api.core.ActiveMQException;
import org.apache.activemq.artemis.api.core.JsonUtil;
import org.apache.activemq.artemis.api.core.QueueConfiguration;
import org.apache.activemq.artemis.api.core.RoutingType;
import org.apache.activemq.artemis.api.core.SimpleString;
import org.apache.activemq.artemis.api.core.client.ActiveMQClient;
import org.apache.activemq.artemis.api.core.client.ClientConsumer;
import org.apache.activemq.artemis.api.core.client.ClientMessage;
import org.apache.activemq.artemis.api.core.client.ClientProducer;
import org.apache.activemq.artemis.api.core.client.ClientSession;
import org.apache.activemq.artemis.api.core.client.ServerLocator;
import org.apache.activemq.artemis.api.core.management.ManagementHelper;
import org.apache.activemq.artemis.core.client.impl.ClientMessageImpl;

/** Management over Core. It lasts for one command, so it outlives no broker and leaves no queue. */
// The factories that replace the deprecated constructors are missing from the clients of Artemis 2.18.
@SuppressWarnings({"deprecation", "removal"})
final class Management implements AutoCloseable {
  private static final String ADDRESS = "activemq.management";
  private static final List<String> COUNTERS =
      List.of(
          "messageCount", "messagesAdded", "messagesAcknowledged", "deliveringCount",
          "consumerCount");

  private final SimpleString replyTo = new SimpleString(ADDRESS + ".workload." + UUID.randomUUID());
  private final ServerLocator locator;
  private final ClientSession session;
  private ClientProducer producer;
  private ClientConsumer consumer;

  Management(Endpoint endpoint) throws Exception {
    locator = ActiveMQClient.createServerLocator("tcp://" + endpoint.address());
    // Blocking sends bring a refusal back as an exception.
    locator.setUseTopologyForLoadBalancing(false).setBlockOnNonDurableSend(true);
    try {
      session =
          locator
              .createSessionFactory()
              .createSession(endpoint.user(), endpoint.password(), false, true, true, true, 0);
    } catch (Exception e) {
      locator.close();
      throw e;
    }
  }

  boolean exists(String queue) throws ActiveMQException {
    return session.queueQuery(new SimpleString(queue)).isExists();
  }

  /** Creates a durable anycast queue, unless there is one of that name. */
  void createQueue(String name) throws ActiveMQException {
    if (!exists(name)) {
      createQueue(name, false);
    }
  }

  void createQueue(String name, boolean temporary) throws ActiveMQException {
    session.createQueue(
        new QueueConfiguration(name)
            .setRoutingType(RoutingType.ANYCAST)
            .setTemporary(temporary)
            .setDurable(!temporary)
            .setAutoCreateAddress(true));
  }

  void setPurgeOnNoConsumers(String queue, boolean purge) throws ActiveMQException {
    String change = Json.write(Json.object("name", queue, "purge-on-no-consumers", purge));
    invoke("broker", "updateQueue", Json.write(List.of(change)));
  }

  Map<String, Object> describe(String queue) throws ActiveMQException {
    var found = session.queueQuery(new SimpleString(queue));
    Map<String, Object> state = Json.object("exists", found.isExists());
    for (String counter : COUNTERS) {
      state.put(counter, found.isExists() ? attribute("queue." + queue, counter) : 0);
    }
    state.put(
        "paging", found.isExists() ? attribute("address." + found.getAddress(), "paging") : false);
    return state;
  }

  Object attribute(String resource, String name) throws ActiveMQException {
    ClientMessage request = session.createMessage(false);
    ManagementHelper.putAttribute(request, resource, name);
    return call(request);
  }

  /** The arguments are a JSON array. */
  Object invoke(String resource, String operation, String arguments) throws ActiveMQException {
    ClientMessage request = session.createMessage(false);
    request.putStringProperty(ManagementHelper.HDR_RESOURCE_NAME, resource);
    request.putStringProperty(ManagementHelper.HDR_OPERATION_NAME, operation);
    String checked = JsonUtil.readJsonArray(arguments).toString();
    request.getBodyBuffer().writeNullableSimpleString(new SimpleString(checked));
    return call(request);
  }

  @Override
  public void close() throws ActiveMQException {
    try (locator) {
      session.close();
    }
  }

  /** Returns the result as the broker's JSON, or null. */
  private Object call(ClientMessage request) throws ActiveMQException {
    if (consumer == null) {
      session.createQueue(new QueueConfiguration(replyTo).setDurable(false).setTemporary(true));
      producer = session.createProducer(ADDRESS);
      consumer = session.createConsumer(replyTo);
      session.start();
    }
    request.putStringProperty(ClientMessageImpl.REPLYTO_HEADER_NAME, replyTo);
    producer.send(request);
    ClientMessage reply = consumer.receive(30_000);
    if (reply == null) {
      throw new IllegalStateException("the broker did not answer a management call");
    }
    SimpleString body = reply.getBodyBuffer().readNullableSimpleString();
    if (!ManagementHelper.hasOperationSucceeded(reply)) {
      throw new IllegalStateException("the management call failed: " + body);
    }
    return body == null ? null : JsonUtil.readJsonArray(body.toString()).get(0);
  }
}
