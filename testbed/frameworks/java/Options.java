package workload;

/** A program's command line: {@code PORT [--prefix TEXT] [--vhost NAME] [--transfer-exception]}. */
record Options(int port, String prefix, String vhost, boolean transferException) {
  static Options parse(String... words) {
    String prefix = "";
    String vhost = "/";
    boolean transferException = false;
    for (int i = 1; i < words.length; i++) {
      switch (words[i]) {
        case "--prefix" -> prefix = words[++i];
        case "--vhost" -> vhost = words[++i];
        case "--transfer-exception" -> transferException = true;
        default -> throw new IllegalArgumentException("unknown option " + words[i]);
      }
    }
    return new Options(Integer.parseInt(words[0]), prefix, vhost, transferException);
  }

  String address() {
    return "127.0.0.1:" + port;
  }
}
