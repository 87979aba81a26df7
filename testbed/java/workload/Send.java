package workload;

import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import javax.jms.DeliveryMode;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.MessageProducer;
import javax.jms.Queue;
import javax.jms.Session;

/** One {@code send} command: a paced run of requests on a session of its own. */
final class Send {
  static final String KEYS =
      "caller queue count rate window timeout ttl correlation header trace size body persistent"
          + " transacted rollback duplicate-id skew background";

  private final Caller caller;
  private final Ledger ledger;
  private final Requests requests;
  private final String queue;
  private final long count;
  private final double nanosApart;
  private final Semaphore window;
  private final long timeout;
  private final long ttl;
  private final boolean persistent;
  private final boolean transacted;
  private final boolean rollback;

  Send(Command command, Caller caller, Ledger ledger) {
    this.caller = caller;
    this.ledger = ledger;
    requests = new Requests(command, caller.endpoint.protocol());
    queue = command.text("queue");
    count = command.number("count", 1, 0);
    nanosApart = command.nanosApart();
    window = new Semaphore(command.integer("window", Integer.MAX_VALUE, 1));
    timeout = command.number("timeout", 30_000, 1);
    ttl = command.number("ttl", 0, 0);
    persistent = command.flag("persistent", false);
    rollback = command.flag("rollback", false);
    transacted = rollback || command.flag("transacted", false);
  }

  /** Returns how many requests were sent. */
  long run() throws JMSException, InterruptedException {
    caller.sendStarted();
    try {
      return sendAll();
    } finally {
      caller.sendEnded(null);
    }
  }

  /** Leaves a failure for the caller's next {@code await}. */
  void runInBackground() {
    caller.sendStarted();
    new Thread(
            () -> {
              Exception failure = null;
              try {
                sendAll();
              } catch (JMSException | InterruptedException | RuntimeException e) {
                caller.warn(e);
                failure = e;
              } finally {
                caller.sendEnded(failure);
              }
            })
        .start();
  }

  private long sendAll() throws JMSException, InterruptedException {
    int mode = transacted ? Session.SESSION_TRANSACTED : Session.AUTO_ACKNOWLEDGE;
    try (Session session = caller.connection.createSession(transacted, mode)) {
      Queue destination = session.createQueue(queue);
      MessageProducer producer = session.createProducer(destination);
      producer.setDeliveryMode(persistent ? DeliveryMode.PERSISTENT : DeliveryMode.NON_PERSISTENT);
      producer.setTimeToLive(ttl);
      long start = System.nanoTime();
      long sent = 0;
      while (sent < count && awaitTurn(start + (long) (sent * nanosApart))) {
        sendOne(session, producer);
        sent++;
      }
      // Non-persistent sends do not wait. After this round trip the broker has them all.
      session.createProducer(destination).close();
      return sent;
    }
  }

  /** False if the caller is stopped first. */
  private boolean awaitTurn(long due) throws InterruptedException {
    while (!window.tryAcquire(100, TimeUnit.MILLISECONDS)) {
      if (caller.isStopped()) {
        return false;
      }
    }
    return caller.rest(due - System.nanoTime(), TimeUnit.NANOSECONDS);
  }

  private void sendOne(Session session, MessageProducer producer) throws JMSException {
    Message message = requests.create(session);
    Requests.Labels labels = requests.label(message);
    Caller.Inbox inbox = caller.inbox();
    Request request = new Request(caller, queue, inbox.queue().getQueueName(), labels);
    caller.track(request, inbox);
    request.settled.thenRun(window::release);
    try {
      message.setJMSReplyTo(inbox.queue());
      message.setStringProperty(Ledger.SEQUENCE, ledger.add(request));
      request.sending(timeout);
      producer.send(message);
      if (rollback) {
        session.rollback();
      } else if (transacted) {
        session.commit();
      }
      request.sent(message.getJMSMessageID());
    } catch (JMSException | RuntimeException e) {
      request.settled.complete(false);
      throw e;
    }
  }
}
