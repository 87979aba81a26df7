package workload;

import java.lang.reflect.Field;
import java.net.Socket;
import javax.jms.Connection;
import javax.jms.ConnectionFactory;
import org.apache.activemq.artemis.api.core.ActiveMQNotConnectedException;
import org.apache.activemq.artemis.jms.client.ActiveMQConnection;
import org.apache.activemq.artemis.jms.client.ActiveMQConnectionFactory;
import org.apache.qpid.jms.JmsConnection;
import org.apache.qpid.jms.JmsConnectionFactory;
import org.apache.qpid.jms.provider.amqp.AmqpProvider;

/** The three JMS clients, and what JMS has no words for. */
enum Protocol {
  CORE {
    @Override
    ConnectionFactory factory(String address, Endpoint.Tuning tuning) {
      var factory = new ActiveMQConnectionFactory("tcp://" + address);
      // In a cluster the client would otherwise pick any node.
      factory.setUseTopologyForLoadBalancing(false);
      factory.setCompressLargeMessage(tuning.compress());
      if (!tuning.prefetch()) {
        factory.setConsumerWindowSize(0);
      }
      return factory;
    }

    @Override
    void dropSocket(Connection connection) {
      var sessions = ((ActiveMQConnection) connection).getSessionFactory();
      var remote = sessions.getConnection();
      if (remote != null) {
        remote.getTransportConnection().forceClose();
        // Unless told, the client waits 30 s for the answer to its goodbye.
        remote.fail(new ActiveMQNotConnectedException("dropped on purpose"));
      }
    }
  },

  AMQP {
    @Override
    ConnectionFactory factory(String address, Endpoint.Tuning tuning) {
      return new JmsConnectionFactory(
          "amqp://" + address + "?jms.validatePropertyNames=false"
              + (tuning.prefetch() ? "" : "&jms.prefetchPolicy.all=0")
              + (tuning.uuidIds() ? "&jms.messageIDPolicy.messageIDType=UUID" : ""));
    }

    @Override
    void dropSocket(Connection connection) throws Exception {
      // Qpid offers no public way to its transport.
      Field provider = JmsConnection.class.getDeclaredField("provider");
      provider.setAccessible(true);
      ((AmqpProvider) provider.get(connection)).getTransport().close();
    }
  },

  OPENWIRE {
    @Override
    ConnectionFactory factory(String address, Endpoint.Tuning tuning) {
      var factory = new org.apache.activemq.ActiveMQConnectionFactory("tcp://" + address);
      // The broker sends no advisories, so the client would take every temporary queue for deleted.
      factory.setWatchTopicAdvisories(false);
      // Leave redelivery limits and delays to the broker, as the other clients do.
      factory.getRedeliveryPolicy().setMaximumRedeliveries(-1);
      factory.getRedeliveryPolicy().setInitialRedeliveryDelay(0);
      factory.getRedeliveryPolicy().setRedeliveryDelay(0);
      if (!tuning.prefetch()) {
        factory.getPrefetchPolicy().setAll(0);
      }
      return factory;
    }

    @Override
    void dropSocket(Connection connection) throws Exception {
      var transport = ((org.apache.activemq.ActiveMQConnection) connection).getTransport();
      transport.narrow(Socket.class).close();
    }
  };

  abstract ConnectionFactory factory(String address, Endpoint.Tuning tuning);

  /** Closes the socket with no goodbye, as the end of a process does. */
  abstract void dropSocket(Connection connection) throws Exception;
}
