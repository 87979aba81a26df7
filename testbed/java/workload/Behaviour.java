package workload;

/** What a {@code responder} command asks for. An "every" of zero means never. */
record Behaviour(
    String queue,
    String selector,
    Command.Choice mode,
    Command.Choice correlate,
    boolean prefetch,
    boolean acknowledges,
    int threads,
    int replies,
    long delay,
    long dropEvery,
    long lateEvery,
    long late) {

  static final String KEYS =
      "name protocol port queue mode correlate prefetch ack threads replies delay drop-every"
          + " late-every late selector";

  static Behaviour of(Command command) {
    var mode = command.choice("mode", "answer", "hang", "ignore", "rollback", "forward:QUEUE");
    boolean prefetch = command.choice("prefetch", "default", "0").is("default");
    Command.require(prefetch || !mode.is("hang"), "hang needs the default prefetch");
    Command.require(
        command.has("late-every") == command.has("late"), "late-every and late go together");
    return new Behaviour(
        command.text("queue"),
        command.text("selector", null),
        mode,
        command.choice("correlate", "message-id", "correlation-id", "none", "header:NAME"),
        prefetch,
        command.choice("ack", "auto", "never").is("auto"),
        command.integer("threads", 1, 1),
        command.integer("replies", 1, 0),
        command.number("delay", 0, 0),
        command.number("drop-every", 0, 1),
        command.number("late-every", 0, 1),
        command.number("late", 0, 0));
  }

  /** Requests are numbered from 1. */
  boolean drops(long number) {
    return dropEvery > 0 && number % dropEvery == 0;
  }

  boolean answersLate(long number) {
    return lateEvery > 0 && number % lateEvery == 0;
  }
}
