package workload;

import java.util.HexFormat;
import java.util.concurrent.ThreadLocalRandom;

/** Makes W3C trace contexts. */
final class Traceparent {
  private Traceparent() {}

  static String sampled() {
    return "00-" + randomHex() + randomHex() + "-" + randomHex() + "-01";
  }

  private static String randomHex() {
    return HexFormat.of().toHexDigits(ThreadLocalRandom.current().nextLong());
  }
}
