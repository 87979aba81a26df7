package workload;

/**
 * A request or a reply in either protocol. Absent parts are null, and {@code replyTo} is a bare
 * queue name or routing key.
 */
record Letter(
    String messageId,
    String correlationId,
    String replyTo,
    String sequence,
    String traceparent,
    Long ttl,
    byte[] body) {

  /** The private header that ties a reply to its request, whatever the ids say. */
  static final String SEQUENCE = "workloadSequence";

  static final String TRACEPARENT = "traceparent";

  /** The parts that callers and responders read. */
  static Letter received(Object messageId, Object correlationId, String replyTo, Object sequence) {
    return new Letter(
        text(messageId), text(correlationId), replyTo, text(sequence), null, null, null);
  }

  private static String text(Object value) {
    return value == null ? null : value.toString();
  }
}
