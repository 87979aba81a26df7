package workload;

/** One call as its caller saw it. Its kind is what the responder was asked to do. */
final class Call {
  final String kind;
  String operation;
  volatile String correlationId;
  private final String queue;
  private final long began = System.nanoTime();
  private String fate;
  private String errorType;

  Call(String kind, String queue) {
    this.kind = kind;
    this.queue = queue;
    fate = isOneWay() ? "oneway" : "answer";
  }

  boolean isOneWay() {
    return kind.equals("oneway");
  }

  /** A caller cannot tell a late reply from none, but the plan can. */
  void timedOut() {
    fate = kind.equals("drop") || kind.equals("error") ? "drop" : "late";
  }

  void failed(Throwable remote) {
    fate = "error";
    errorType = remote.getClass().getName();
  }

  void report() {
    System.out.println(
        Json.write(
            Json.object(
                "kind", kind,
                "queue", queue,
                "correlationId", correlationId,
                "fate", fate,
                "operation", operation,
                "errorType", errorType,
                "ms", (System.nanoTime() - began) / 1_000_000)));
  }
}
