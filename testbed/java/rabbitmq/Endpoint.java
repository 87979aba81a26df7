package workload;

import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import java.util.Map;

/** Where and as whom to connect. */
record Endpoint(int port, String vhost, String user, String password) {
  static final String HOST = "127.0.0.1";
  static final int CLOSE_TIMEOUT_MS = 5000;

  interface Work {
    Map<String, Object> on(Channel channel) throws Exception;
  }

  Endpoint with(Command command) {
    return new Endpoint(command.integer("port", port, 1), vhost, user, password);
  }

  ConnectionFactory factory() {
    ConnectionFactory factory = new ConnectionFactory();
    factory.setHost(HOST);
    factory.setPort(port);
    factory.setVirtualHost(vhost);
    factory.setUsername(user);
    factory.setPassword(password);
    factory.setAutomaticRecoveryEnabled(false);
    factory.setChannelRpcTimeout(60_000);
    return factory;
  }

  /** Does the work on an AMQP 0-9-1 connection of its own. */
  Map<String, Object> onChannel(Work work) throws Exception {
    Connection connection = factory().newConnection("workload");
    try {
      return work.on(connection.createChannel());
    } finally {
      // Unlike close, this does not hide the work's failure behind one of its own.
      connection.abort(CLOSE_TIMEOUT_MS);
    }
  }
}
