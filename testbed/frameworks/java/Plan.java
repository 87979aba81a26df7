package workload;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.Writer;
import java.util.List;
import java.util.concurrent.Semaphore;

/** The calls that each program makes, and what its responder does with them. */
final class Plan {
  /** How long a caller waits. It is the default of Spring AMQP, Spring Kafka and Quarkus. */
  static final int TIMEOUT_MS = 5_000;

  // Camel looks for timeouts only once a second, and so may wait that much longer.
  private static final int LATE_MS = 8_000;
  // The one-way messages precede a long wait, so that by the end an agent has counted them.
  private static final List<String> KINDS =
      List.of("answer", "answer", "error", "oneway", "drop", "answer", "oneway", "late", "answer");
  private static final Semaphore LATE_WORK_DONE = new Semaphore(0);

  interface Caller {
    void make(Call call) throws Exception;
  }

  private Plan() {}

  /** Null where no reply is to be sent. */
  static String respond(String kind) throws InterruptedException {
    if (kind.equals("error")) {
      throw new IllegalArgumentException("no such account");
    }
    if (kind.equals("late")) {
      Thread.sleep(LATE_MS);
      LATE_WORK_DONE.release();
    }
    return kind.equals("drop") || kind.equals("oneway") ? null : "42";
  }

  /** Makes calls when standard input asks for them, and ends the process when that ends. */
  static void run(String queue, Caller caller) throws Exception {
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    System.out.println("ready");
    String line = input.readLine();
    for (; "probe".equals(line); line = input.readLine()) {
      make(new Call("answer", queue), caller);
    }
    if (line != null) {
      for (String kind : KINDS) {
        make(new Call(kind, queue), caller);
      }
      System.out.println("done");
      input.transferTo(Writer.nullWriter());
    }
    Runtime.getRuntime().halt(0);
  }

  /** The frameworks' threads would otherwise keep a program that has failed alive. */
  static void haltOnFailure() {
    Thread.currentThread()
        .setUncaughtExceptionHandler(
            (thread, failure) -> {
              failure.printStackTrace();
              Runtime.getRuntime().halt(1);
            });
  }

  private static void make(Call call, Caller caller) throws Exception {
    caller.make(call);
    call.report();
    if (call.kind.equals("late")) {
      LATE_WORK_DONE.acquire();
    }
  }
}
