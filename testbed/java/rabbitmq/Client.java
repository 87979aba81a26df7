package workload;

/** Whatever runs under a name until it is stopped. */
interface Client {
  /** Returns once the broker knows of this client's queues, producers and consumers. */
  void attach() throws Exception;

  void stop(boolean abruptly) throws Exception;
}
