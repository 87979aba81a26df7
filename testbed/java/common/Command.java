package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.net.URLDecoder;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** One line of input: {@code verb key=value ...}. */
record Command(String verb, Map<String, String> values) {
  /** A value such as {@code forward:QUEUE}. The argument is null for a plain word. */
  record Choice(String kind, String argument) {
    boolean is(String name) {
      return kind.equals(name);
    }
  }

  static Command parse(String line) {
    String[] words = line.strip().split("\\s+");
    Map<String, String> values = new HashMap<>();
    for (int i = 1; i < words.length; i++) {
      String[] pair = words[i].split("=", 2);
      require(pair.length == 2, "expected key=value, found " + words[i]);
      require(values.put(pair[0], decode(pair[1])) == null, pair[0] + " is given twice");
    }
    return new Command(words[0], values);
  }

  static String decode(String text) {
    // URLDecoder reads forms, where a plus is a space.
    return URLDecoder.decode(text.replace("+", "%2B"), UTF_8);
  }

  static void require(boolean condition, String complaint) {
    if (!condition) {
      throw new IllegalArgumentException(complaint);
    }
  }

  /** Refuses any key that is not in the space-separated list. */
  Command allowing(String keys) {
    List<String> allowed = List.of(keys.split(" "));
    for (String key : values.keySet()) {
      require(allowed.contains(key), "unknown key " + key + "; " + verb + " takes: " + keys);
    }
    return this;
  }

  boolean has(String key) {
    return values.containsKey(key);
  }

  String text(String key) {
    require(!text(key, "").isEmpty(), verb + " needs " + key + "=");
    return values.get(key);
  }

  String text(String key, String fallback) {
    return values.getOrDefault(key, fallback);
  }

  long number(String key, long fallback, long least) {
    if (!has(key)) {
      return fallback;
    }
    require(values.get(key).matches("-?[0-9]{1,18}"), key + " must be a whole number");
    long number = Long.parseLong(values.get(key));
    require(number >= least, key + " must be at least " + least);
    return number;
  }

  int integer(String key, int fallback, int least) {
    long number = number(key, fallback, least);
    require(number <= Integer.MAX_VALUE, key + " is too large");
    return (int) number;
  }

  /** The time from one message to the next at {@code rate} a second; zero without that key. */
  double nanosApart() {
    if (!has("rate")) {
      return 0;
    }
    String rate = text("rate");
    boolean valid = rate.matches("[0-9]+(\\.[0-9]+)?") && Double.parseDouble(rate) > 0;
    require(valid, "rate must be a positive number");
    return 1e9 / Double.parseDouble(rate);
  }

  boolean flag(String key, boolean fallback) {
    return has(key) ? choice(key, "true", "false").is("true") : fallback;
  }

  /** The first form is the default. A form like {@code queue:NAME} takes an argument. */
  Choice choice(String key, String... forms) {
    String[] given = text(key, forms[0]).split(":", 2);
    for (String form : forms) {
      if (given.length == 1 && form.equals(given[0])) {
        return new Choice(given[0], null);
      }
      if (given.length == 2 && form.startsWith(given[0] + ":") && !given[1].isEmpty()) {
        return new Choice(given[0], given[1]);
      }
    }
    throw new IllegalArgumentException(key + " must be " + String.join("|", forms));
  }
}
