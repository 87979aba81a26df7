package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.List;
import java.util.function.UnaryOperator;
import org.apache.kafka.clients.producer.ProducerRecord;

/** One record of a {@code produce} command. Unlike the client's, its header names are bytes. */
record Draft(long timestamp, byte[] key, byte[] value, List<Draft.Field> headers) {
  record Field(byte[] name, byte[] value) {}

  static Draft of(Command command, long number) {
    Command.require(!command.has("size") || !command.has("value"), "give size or value, not both");
    List<Field> headers = new ArrayList<>();
    if (command.has("headers")) {
      for (String header : command.text("headers").split(",")) {
        String[] pair = header.split(":", 2);
        Command.require(pair.length == 2 && !pair[0].equals("null"), "headers is NAME:VALUE,...");
        headers.add(
            new Field(
                bytes(pair[0], number, Command::decode), bytes(pair[1], number, Command::decode)));
      }
    }
    String value =
        command.has("size")
            ? "x".repeat(command.integer("size", 0, 0))
            : command.text("value", "message {n}");
    return new Draft(
        command.number("timestamp", System.currentTimeMillis(), 0),
        bytes(command.text("key", "null"), number, it -> it),
        bytes(value, number, it -> it),
        headers);
  }

  boolean hasTextNames() {
    return headers.stream()
        .allMatch(it -> Arrays.equals(new String(it.name, UTF_8).getBytes(UTF_8), it.name));
  }

  ProducerRecord<byte[], byte[]> record(String topic, int partition) {
    var record = new ProducerRecord<>(topic, partition, timestamp, key, value);
    headers.forEach(it -> record.headers().add(new String(it.name, UTF_8), it.value));
    return record;
  }

  private static byte[] bytes(String given, long number, UnaryOperator<String> decode) {
    if (given.equals("null")) {
      return null;
    }
    if (given.startsWith("0x")) {
      return HexFormat.of().parseHex(given.substring(2));
    }
    return decode.apply(given.replace("{n}", Long.toString(number))).getBytes(UTF_8);
  }
}
