package workload;

/** Takes the replies to its requests, and knows what is still open. */
final class Caller extends Party {
  static final String KEYS = "name protocol port reply reply-to consume";

  final boolean consumes;
  final OpenWork open = new OpenWork();
  private final Command.Choice reply;
  private final Ledger ledger;
  private String replyTo;

  Caller(Command command, Endpoint endpoint, Ledger ledger) {
    super(command, endpoint);
    this.ledger = ledger;
    Command.require(command.has("reply"), "caller needs reply=");
    reply = command.choice("reply", "exclusive", "direct", "queue:NAME");
    consumes = command.flag("consume", true);
    replyTo = command.text("reply-to", null);
    Command.require(
        !reply.is("direct") || consumes && !command.text("protocol", "").equals("amqp10"),
        "reply=direct needs amqp091 and a consumer");
  }

  @Override
  void listen() throws Exception {
    String queue =
        switch (reply.kind()) {
          case "exclusive" -> link.declareExclusiveQueue();
          case "direct" -> Amqp091Link.DIRECT_REPLY_TO;
          default -> reply.argument();
        };
    replyTo = replyTo == null ? queue : replyTo;
    if (consumes) {
      consume(queue, 0);
    }
  }

  @Override
  void receive(Link.Delivery delivery) throws Exception {
    delivery.ack().run();
    ledger.answer(delivery.letter().sequence(), replyTo, true);
  }

  String replyTo() {
    return replyTo;
  }
}
