package embedded;

import java.nio.file.Path;
import org.apache.activemq.artemis.core.server.embedded.EmbeddedActiveMQ;
import org.apache.activemq.artemis.spi.core.security.ActiveMQJAASSecurityManager;

/** Runs a broker from its jars alone, for a version whose distribution is not at hand. */
public final class Broker {
  private Broker() {}

  /** Takes the path of broker.xml. */
  public static void main(String[] args) throws Exception {
    // Log4j's own hook would cut off the log of a clean stop.
    System.setProperty("log4j2.shutdownHookEnabled", "false");
    EmbeddedActiveMQ broker =
        new EmbeddedActiveMQ()
            .setConfigResourcePath(Path.of(args[0]).toUri().toString())
            .setSecurityManager(new ActiveMQJAASSecurityManager("activemq"));
    Runtime.getRuntime().addShutdownHook(new Thread(() -> stop(broker)));
    broker.start();
    // The server only logs a failure to activate, such as a port in use.
    var server = broker.getActiveMQServer();
    if (!server.isActive() && !server.getHAPolicy().isBackup()) {
      System.exit(1);
    }
    Thread.currentThread().join();
  }

  private static void stop(EmbeddedActiveMQ broker) {
    try {
      broker.stop();
    } catch (Exception e) {
      e.printStackTrace();
    }
  }
}
