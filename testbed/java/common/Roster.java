package workload;

import java.util.HashMap;
import java.util.HashSet;
import java.util.Map;
import java.util.Set;

/** The clients that commands have started, by name. */
final class Roster {
  /** Whatever runs under a name until it is stopped. */
  interface Member {
    /** Returns once the broker knows of this client's queues, producers and consumers. */
    void attach() throws Exception;

    void stop(boolean abruptly) throws Exception;
  }

  private record Started(String name, Class<?> kind) {}

  private final Map<String, Member> members = new HashMap<>();
  private final Set<Started> everStarted = new HashSet<>();

  Map<String, Object> start(Command command, Member member) throws Exception {
    String name = command.text("name");
    Command.require(!members.containsKey(name), name + " is already running");
    try {
      member.attach();
    } catch (Exception e) {
      member.stop(false);
      throw e;
    }
    members.put(name, member);
    everStarted.add(new Started(name, member.getClass()));
    return Map.of();
  }

  Member running(String name) {
    Command.require(members.containsKey(name), "nothing is running as " + name);
    return members.get(name);
  }

  <T> T caller(Command command, Class<T> kind) {
    String name = command.text("caller");
    Command.require(kind.isInstance(members.get(name)), "no caller is running as " + name);
    return kind.cast(members.get(name));
  }

  /** The name in {@code caller=}, or null. It may have stopped, since fates outlive a caller. */
  String pastCaller(Command command, Class<?> kind) {
    String name = command.text("caller", null);
    Command.require(
        name == null || everStarted.contains(new Started(name, kind)),
        "no caller is named " + name);
    return name;
  }

  Map<String, Object> stop(String name, boolean abruptly) throws Exception {
    Member member = running(name);
    members.remove(name);
    member.stop(abruptly);
    return Map.of();
  }

  void close() {
    members.forEach(
        (name, member) -> {
          try {
            member.stop(false);
          } catch (Exception e) {
            Failures.warn(name, e);
          }
        });
  }
}
