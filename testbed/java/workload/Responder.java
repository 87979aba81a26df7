package workload;

import static java.util.concurrent.TimeUnit.MILLISECONDS;

import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicLong;
import javax.jms.Destination;
import javax.jms.JMSException;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.MessageProducer;
import javax.jms.Session;
import javax.jms.TemporaryQueue;
import org.apache.activemq.artemis.api.jms.ActiveMQJMSConstants;

/** Serves a request queue, well or badly. */
final class Responder extends Client {
  private final Behaviour behaviour;
  private final Ledger ledger;
  private final AtomicLong taken = new AtomicLong();
  private final Map<Destination, Destination> replyQueues = new ConcurrentHashMap<>();
  private final Semaphore idleThreads;
  private final ScheduledExecutorService lateReplies = Executors.newSingleThreadScheduledExecutor();
  private Session lateSession;
  private MessageProducer lateProducer;

  Responder(String name, Behaviour behaviour, Endpoint endpoint, Ledger ledger)
      throws JMSException {
    super(name, endpoint, new Endpoint.Tuning(behaviour.prefetch(), false, false));
    this.behaviour = behaviour;
    this.ledger = ledger;
    idleThreads = new Semaphore(behaviour.threads());
  }

  @Override
  void attach() throws JMSException {
    if (behaviour.lateEvery() > 0) {
      lateSession = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
      lateProducer = lateSession.createProducer(null);
    }
    for (int i = 0; i < behaviour.threads(); i++) {
      Session session = openSession();
      MessageConsumer consumer = subscribe(session);
      if (!behaviour.mode().is("hang")) {
        MessageProducer producer = session.createProducer(null);
        new Thread(() -> serve(session, consumer, producer), name + "-" + i).start();
      }
    }
  }

  /** A request that has been answered must also be acknowledged, or it is answered twice. */
  @Override
  void finishWork() throws InterruptedException {
    idleThreads.tryAcquire(behaviour.threads(), 2000, MILLISECONDS);
  }

  private Session openSession() throws JMSException {
    if (behaviour.mode().is("rollback")) {
      return connection.createSession(true, Session.SESSION_TRANSACTED);
    }
    // On Core the standard mode costs a round trip for each acknowledgement.
    return connection.createSession(
        false,
        endpoint.protocol() == Protocol.CORE
            ? ActiveMQJMSConstants.INDIVIDUAL_ACKNOWLEDGE
            : Session.CLIENT_ACKNOWLEDGE);
  }

  private MessageConsumer subscribe(Session session) throws JMSException {
    return session.createConsumer(session.createQueue(behaviour.queue()), behaviour.selector());
  }

  private void serve(Session session, MessageConsumer first, MessageProducer producer) {
    try {
      MessageConsumer consumer = first;
      for (Message request = next(consumer); request != null; request = next(consumer)) {
        if (!rest(behaviour.delay(), MILLISECONDS) || !idleThreads.tryAcquire()) {
          return;
        }
        try {
          if (!behaviour.mode().is("rollback")) {
            handle(request, session, producer);
            continue;
          }
          session.rollback();
          if (endpoint.protocol() == Protocol.OPENWIRE) {
            // This client redelivers from its own buffer until the consumer closes.
            consumer.close();
            consumer = subscribe(session);
          }
        } finally {
          idleThreads.release();
        }
      }
    } catch (JMSException | InterruptedException | RuntimeException e) {
      warn(e);
    }
  }

  /** Null once the connection is closed. */
  private Message next(MessageConsumer consumer) throws JMSException {
    if (behaviour.prefetch() || endpoint.protocol() != Protocol.OPENWIRE) {
      return consumer.receive();
    }
    // The broker answers an OpenWire pull that has no time limit at once, even with nothing.
    Message request = null;
    while (request == null && !isStopped()) {
      request = consumer.receive(1000);
    }
    return request;
  }

  private void handle(Message request, Session session, MessageProducer producer)
      throws JMSException {
    long number = taken.incrementAndGet();
    if (!behaviour.drops(number)) {
      if (behaviour.mode().is("forward")) {
        forward(request, session, producer);
      } else if (behaviour.mode().is("answer") && request.getJMSReplyTo() != null) {
        Reply reply = Reply.to(replyQueue(request), request, behaviour.correlate());
        if (behaviour.answersLate(number)) {
          lateReplies.schedule(
              () -> send(reply, lateSession, lateProducer), behaviour.late(), MILLISECONDS);
        } else {
          send(reply, session, producer);
        }
      }
    }
    if (behaviour.acknowledges()) {
      request.acknowledge();
    }
  }

  /** Core looks up each new destination object at the broker, so named queues reuse theirs. */
  private Destination replyQueue(Message request) throws JMSException {
    Destination queue = request.getJMSReplyTo();
    return queue instanceof TemporaryQueue ? queue : replyQueues.computeIfAbsent(queue, q -> q);
  }

  private void forward(Message request, Session session, MessageProducer producer)
      throws JMSException {
    long expiration = request.getJMSExpiration();
    long ttl = expiration == 0 ? 0 : Math.max(1, expiration - System.currentTimeMillis());
    producer.send(
        session.createQueue(behaviour.mode().argument()),
        request,
        request.getJMSDeliveryMode(),
        request.getJMSPriority(),
        ttl);
  }

  private void send(Reply reply, Session session, MessageProducer producer) {
    try {
      for (int i = 0; i < behaviour.replies(); i++) {
        reply.send(session, producer, ledger);
      }
    } catch (JMSException e) {
      // The caller may have given up and deleted its queue.
      warn(e);
    }
  }
}
