package workload;

/** Puts failures into words. */
final class Failures {
  private Failures() {}

  /** The message with those of its causes, since JMS wrappers often say little. */
  static String describe(Throwable failure) {
    StringBuilder text = new StringBuilder();
    for (Throwable cause = failure; cause != null; cause = cause.getCause()) {
      String message = cause.getMessage() == null ? cause.toString() : cause.getMessage();
      if (text.indexOf(message) < 0) {
        text.append(text.isEmpty() ? "" : ": ").append(message);
      }
    }
    return text.toString();
  }

  /** Reports a failure that no command is waiting for. */
  static void warn(String who, Throwable failure) {
    System.err.println("workload: " + who + ": " + describe(failure));
  }
}
