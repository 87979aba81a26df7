package workload;

import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.Queue;
import javax.jms.Session;
import javax.jms.TemporaryQueue;

/** Owns the reply queues of its requests, takes the replies, and knows what is still open. */
final class Caller extends Client {
  static final String KEYS = "name protocol port reply consume compress amqp-id";

  /** A reply queue. The consumer is null if replies stay in it. */
  record Inbox(Session session, Queue queue, MessageConsumer consumer) {}

  final boolean consumes;
  private final Command.Choice reply;
  private final Ledger ledger;
  // A listener may not close its own consumer, so another thread deletes per-request queues.
  private final ExecutorService cleaner = Executors.newCachedThreadPool();
  private Inbox shared;
  private long replies;
  private int sending;
  private long open;
  private Exception failure;

  private Caller(Command command, Endpoint endpoint, Endpoint.Tuning tuning, Command.Choice reply,
      boolean consumes, Ledger ledger) throws JMSException {
    super(command.text("name"), endpoint, tuning);
    this.reply = reply;
    this.consumes = consumes;
    this.ledger = ledger;
  }

  static Caller connect(Command command, Endpoint endpoint, Ledger ledger) throws JMSException {
    Command.require(command.has("reply"), "caller needs reply=");
    var reply = command.choice("reply", "temp", "temp-per-request", "queue:NAME");
    boolean compress = command.flag("compress", false);
    boolean uuidIds = command.choice("amqp-id", "default", "uuid").is("uuid");
    Command.require(!compress || endpoint.protocol() == Protocol.CORE, "compress needs Core");
    Command.require(!uuidIds || endpoint.protocol() == Protocol.AMQP, "amqp-id needs AMQP");
    var tuning = new Endpoint.Tuning(true, compress, uuidIds);
    return new Caller(command, endpoint, tuning, reply, command.flag("consume", true), ledger);
  }

  @Override
  void attach() throws Exception {
    if (reply.is("queue") && !consumes) {
      // With no consumer, nothing else would create the queue.
      try (Management management = new Management(endpoint)) {
        management.createQueue(reply.argument());
      }
    }
    if (!reply.is("temp-per-request")) {
      shared = openInbox();
    }
  }

  @Override
  synchronized void finishWork() throws InterruptedException {
    // Bounded, because a broker that holds back credit can block a send for ever.
    long deadline = System.nanoTime() + TimeUnit.SECONDS.toNanos(2);
    while (sending > 0 && System.nanoTime() < deadline) {
      wait(100);
    }
  }

  /** The reply queue for one more request. */
  Inbox inbox() throws JMSException {
    return shared == null ? openInbox() : shared;
  }

  /** Counts the request as open until it is settled and its own queue, if any, is gone. */
  void track(Request request, Inbox inbox) {
    changeOpen(1);
    if (inbox == shared) {
      request.settled.thenRun(() -> changeOpen(-1));
    } else {
      request.settled.thenRunAsync(() -> delete(inbox), cleaner).thenRun(() -> changeOpen(-1));
    }
  }

  synchronized void sendStarted() {
    sending++;
  }

  /** Takes the failure that no command has reported yet, or null. */
  synchronized void sendEnded(Exception unreported) {
    sending--;
    failure = failure == null ? unreported : failure;
    notifyAll();
  }

  synchronized void countReply() {
    replies++;
    notifyAll();
  }

  /** Waits for so many replies or, if that is negative, until nothing is open. */
  synchronized void await(long wanted, long withinMs) throws Exception {
    long deadline = System.nanoTime() + TimeUnit.MILLISECONDS.toNanos(withinMs);
    while (failure == null && (wanted < 0 ? sending > 0 || open > 0 : replies < wanted)) {
      long left = deadline - System.nanoTime();
      if (left <= 0) {
        throw new IllegalStateException(
            "after %d ms: %d replies, %d requests open, %d sends running"
                .formatted(withinMs, replies, open, sending));
      }
      TimeUnit.NANOSECONDS.timedWait(this, left);
    }
    if (failure != null) {
      Exception cause = failure;
      failure = null;
      throw new IllegalStateException("a background send failed", cause);
    }
  }

  private synchronized void changeOpen(int change) {
    open += change;
    if (open == 0) {
      notifyAll();
    }
  }

  private Inbox openInbox() throws JMSException {
    Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
    Queue queue =
        reply.is("queue") ? session.createQueue(reply.argument()) : session.createTemporaryQueue();
    if (!consumes) {
      return new Inbox(session, queue, null);
    }
    MessageConsumer consumer = session.createConsumer(queue);
    consumer.setMessageListener(this::receive);
    return new Inbox(session, queue, consumer);
  }

  private void receive(Message message) {
    try {
      Request request = ledger.find(message.getStringProperty(Ledger.SEQUENCE));
      if (request != null && message.propertyExists(Ledger.REPLIED_AT)) {
        request.received(message.getLongProperty(Ledger.REPLIED_AT));
      }
      countReply();
    } catch (JMSException e) {
      warn(e);
    }
  }

  private void delete(Inbox inbox) {
    try {
      if (inbox.consumer() != null) {
        inbox.consumer().close();
      }
      ((TemporaryQueue) inbox.queue()).delete();
      inbox.session().close();
    } catch (JMSException e) {
      warn(e);
    }
  }
}
