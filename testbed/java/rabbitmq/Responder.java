package workload;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MILLISECONDS;

import java.util.concurrent.CompletableFuture;

/** Answers the requests of one queue, or fails to in a chosen way. */
final class Responder extends Party {
  static final String KEYS =
      "name queue protocol port mode delay drop-every late-every late prefetch correlate"
          + " reply-exchange";
  private static final byte[] BODY = "reply".getBytes(UTF_8);

  private final Ledger ledger;
  private final String queue;
  private final Command.Choice mode;
  private final Command.Choice correlate;
  private final String replyExchange;
  private final int prefetch;
  private final long delay;
  private final long dropEvery;
  private final long lateEvery;
  private final long late;
  private long received;

  Responder(Command command, Endpoint endpoint, Ledger ledger) {
    super(command, endpoint);
    Command.require(
        command.has("late-every") == command.has("late"), "late-every and late go together");
    this.ledger = ledger;
    queue = command.text("queue");
    mode = command.choice("mode", "answer", "hang", "ignore", "reject", "requeue");
    correlate = command.choice("correlate", "correlation-id", "message-id", "none");
    replyExchange = command.text("reply-exchange", "");
    prefetch = command.integer("prefetch", 0, 0);
    delay = command.number("delay", 0, 0);
    dropEvery = command.number("drop-every", Long.MAX_VALUE, 1);
    lateEvery = command.number("late-every", Long.MAX_VALUE, 1);
    late = command.number("late", 0, 0);
  }

  @Override
  void listen() throws Exception {
    consume(queue, prefetch);
  }

  @Override
  void receive(Link.Delivery delivery) throws Exception {
    received++;
    if (mode.is("hang") || !rest(delay, MILLISECONDS)) {
      return;
    }
    if (mode.is("reject")) {
      delivery.reject().run();
      return;
    }
    if (mode.is("requeue")) {
      delivery.requeue().run();
      return;
    }
    Letter request = delivery.letter();
    if (mode.is("answer") && request.replyTo() != null && received % dropEvery != 0) {
      if (received % lateEvery == 0) {
        CompletableFuture.delayedExecutor(late, MILLISECONDS)
            .execute(() -> attempt(() -> reply(request)));
      } else {
        reply(request);
      }
    }
    delivery.ack().run();
  }

  private void reply(Letter request) throws Exception {
    String correlationId =
        switch (correlate.kind()) {
          case "correlation-id" -> request.correlationId();
          case "message-id" -> request.messageId();
          default -> null;
        };
    Letter reply = new Letter(null, correlationId, null, request.sequence(), null, null, BODY);
    link.publish(replyExchange, request.replyTo(), reply);
    ledger.answer(request.sequence(), request.replyTo(), false);
  }
}
