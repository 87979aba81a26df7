package workload;

import static java.util.stream.Collectors.joining;

import com.rabbitmq.client.LongString;
import java.util.Date;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;

/** Shows header values with their types, the same way each time. */
final class Values {
  private Values() {}

  /** Sorted by name. A null table is an empty one. */
  static Map<String, String> describeAll(Map<?, ?> table) {
    Map<String, String> described = new TreeMap<>();
    if (table != null) {
      table.forEach((name, value) -> described.put(name.toString(), describe(value)));
    }
    return described;
  }

  private static String describe(Object value) {
    if (value instanceof LongString text) {
      return "String " + Bytes.textOrChecksum(text.getBytes());
    }
    if (value instanceof byte[] bytes) {
      return "byte[] " + Bytes.checksum(bytes);
    }
    if (value instanceof Date date) {
      return "Date " + date.toInstant();
    }
    if (value instanceof Map<?, ?> table) {
      return "Map " + describeAll(table);
    }
    if (value instanceof List<?> list) {
      return list.stream().map(Values::describe).collect(joining(", ", "List [", "]"));
    }
    return value == null ? null : value.getClass().getSimpleName() + " " + value;
  }
}
