package workload;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;

/** Consumes numbered messages, fails those that it is told to, and remembers the others. */
final class Worker {
  static final String KEYS = "queue fail-every delay dead-letter framework";
  static final int PREFETCH = 10;
  static final long PATIENCE_MS = 120_000;

  private final Numbered.Reader reader;
  private final FutureTask<List<Map<String, Object>>> task = new FutureTask<>(this::consume);
  private volatile int failEvery;
  private volatile long delay;
  private volatile boolean finishing;
  private volatile boolean abandoned;

  Worker(Command command, Numbered.Reader reader) {
    this.reader = reader;
    behave(command);
    new Thread(task, "worker").start();
  }

  void behave(Command command) {
    failEvery = command.integer("fail-every", 0, 0);
    delay = command.number("delay", 0, 0);
  }

  /** Works through the rest of the queue without delay, and returns all that it has accepted. */
  List<Map<String, Object>> finish() throws Exception {
    delay = 0;
    finishing = true;
    try {
      return task.get(PATIENCE_MS, TimeUnit.MILLISECONDS);
    } finally {
      abandon();
    }
  }

  void abandon() {
    abandoned = true;
  }

  private List<Map<String, Object>> consume() throws Exception {
    List<Map<String, Object>> accepted = new ArrayList<>();
    try {
      while (!abandoned) {
        Map<String, Object> row = reader.next();
        if (row == null) {
          if (finishing && reader.isDrained()) {
            break;
          }
          continue;
        }
        Thread.sleep(delay);
        int divisor = failEvery;
        if (divisor > 0 && row.get("n") instanceof Integer number && number % divisor == 0) {
          reader.fail();
        } else {
          reader.accept();
          accepted.add(row);
        }
      }
    } finally {
      reader.close();
    }
    return accepted;
  }
}
