package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Arrays;
import java.util.zip.CRC32;

/** Shows bytes as text that tests can compare. */
final class Bytes {
  private Bytes() {}

  static String checksum(byte[] bytes) {
    CRC32 crc = new CRC32();
    crc.update(bytes);
    return bytes.length + " bytes, CRC " + crc.getValue();
  }

  static String textOrChecksum(byte[] bytes) {
    String text = new String(bytes, UTF_8);
    return Arrays.equals(text.getBytes(UTF_8), bytes) ? text : checksum(bytes);
  }
}
