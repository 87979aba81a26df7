package workload;

/** One connection, reduced to what callers and responders need from either protocol. */
interface Link {
  interface Action {
    void run() throws Exception;
  }

  record Delivery(Letter letter, Action ack, Action reject, Action requeue) {}

  interface Receiver {
    void receive(Delivery delivery);
  }

  static Link open(Command command, Endpoint endpoint) throws Exception {
    String name = command.text("name");
    return command.choice("protocol", "amqp091", "amqp10").is("amqp10")
        ? new Amqp10Link(name, endpoint)
        : new Amqp091Link(name, endpoint);
  }

  String declareExclusiveQueue() throws Exception;

  /** Deliveries come one at a time. A prefetch of zero leaves the client's default. */
  void consume(String queue, int prefetch, Receiver receiver) throws Exception;

  void publish(String exchange, String key, Letter letter) throws Exception;

  /** Returns once the broker has all that was published. */
  void flush() throws Exception;

  /** Closes the socket without a word to the broker. */
  void drop() throws Exception;

  void close();
}
