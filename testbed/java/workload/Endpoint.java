package workload;

import java.util.Locale;
import javax.jms.Connection;
import javax.jms.JMSException;

/** How to reach a broker on this host. */
record Endpoint(Protocol protocol, int port, String user, String password) {
  /** The client settings that commands can change. */
  record Tuning(boolean prefetch, boolean compress, boolean uuidIds) {
    static final Tuning DEFAULT = new Tuning(true, false, false);
  }

  /** This endpoint, changed by a command's {@code protocol=} and {@code port=}. */
  Endpoint with(Command command) {
    String name = command.choice("protocol", "core", "amqp", "openwire").kind();
    return new Endpoint(
        Protocol.valueOf(name.toUpperCase(Locale.ROOT)),
        command.integer("port", port, 1),
        user,
        password);
  }

  String address() {
    return "127.0.0.1:" + port;
  }

  /** A started connection. It does not reconnect, so tests decide what follows a failure. */
  Connection connect(Tuning tuning) throws JMSException {
    Connection connection = protocol.factory(address(), tuning).createConnection(user, password);
    try {
      connection.start();
      return connection;
    } catch (JMSException e) {
      connection.close();
      throw e;
    }
  }
}
