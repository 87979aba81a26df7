package workload;

import java.io.ByteArrayOutputStream;
import java.io.DataInputStream;
import java.io.DataOutputStream;
import java.io.IOException;
import java.net.Socket;
import java.util.zip.CRC32C;
import org.apache.kafka.common.TopicPartitionInfo;
import org.apache.kafka.common.protocol.Errors;

/** Speaks version 3 of Produce itself, because the Java client only writes UTF-8 header names. */
final class RawProduce {
  private static final int TIMEOUT_MS = 30_000;

  private interface Writer {
    void to(DataOutputStream out) throws IOException;
  }

  private RawProduce() {}

  /** Returns the record's offset. */
  static long write(String topic, TopicPartitionInfo partition, Draft draft) throws IOException {
    byte[] request = bytes(out -> request(out, topic, partition.partition(), draft));
    try (Socket socket = new Socket(Cluster.HOST, partition.leader().port())) {
      socket.setSoTimeout(TIMEOUT_MS);
      socket.getOutputStream().write(bytes(out -> sized(out, request)));
      DataInputStream in = new DataInputStream(socket.getInputStream());
      in.skipNBytes(12); // size, correlation id, number of topics
      in.readUTF();
      in.skipNBytes(8); // number of partitions, partition
      Errors.forCode(in.readShort()).maybeThrow();
      return in.readLong();
    }
  }

  private static void request(DataOutputStream out, String topic, int partition, Draft draft)
      throws IOException {
    out.writeShort(0); // Produce
    out.writeShort(3); // version
    out.writeInt(0); // correlation id
    out.writeUTF("workload");
    out.writeShort(-1); // no transactional id
    out.writeShort(-1); // acks from all replicas
    out.writeInt(TIMEOUT_MS);
    out.writeInt(1);
    out.writeUTF(topic);
    out.writeInt(1);
    out.writeInt(partition);
    sized(out, bytes(it -> batch(it, draft)));
  }

  private static void batch(DataOutputStream out, Draft draft) throws IOException {
    byte[] checked = bytes(it -> checkedPart(it, draft));
    CRC32C crc = new CRC32C();
    crc.update(checked);
    out.writeLong(0); // base offset
    out.writeInt(9 + checked.length);
    out.writeInt(-1); // leader epoch
    out.writeByte(2); // format
    out.writeInt((int) crc.getValue());
    out.write(checked);
  }

  private static void checkedPart(DataOutputStream out, Draft draft) throws IOException {
    out.writeShort(0); // attributes
    out.writeInt(0); // last offset delta
    out.writeLong(draft.timestamp()); // first
    out.writeLong(draft.timestamp()); // latest
    out.writeLong(-1); // producer id
    out.writeShort(-1); // producer epoch
    out.writeInt(-1); // sequence
    out.writeInt(1);
    field(out, bytes(it -> record(it, draft)));
  }

  private static void record(DataOutputStream out, Draft draft) throws IOException {
    out.write(new byte[3]); // attributes, timestamp delta, offset delta
    field(out, draft.key());
    field(out, draft.value());
    varint(out, draft.headers().size());
    for (Draft.Field header : draft.headers()) {
      field(out, header.name());
      field(out, header.value());
    }
  }

  private static void sized(DataOutputStream out, byte[] bytes) throws IOException {
    out.writeInt(bytes.length);
    out.write(bytes);
  }

  private static void field(DataOutputStream out, byte[] bytes) throws IOException {
    varint(out, bytes == null ? -1 : bytes.length);
    if (bytes != null) {
      out.write(bytes);
    }
  }

  private static void varint(DataOutputStream out, int value) throws IOException {
    int zigzag = value << 1 ^ value >> 31;
    for (; zigzag >>> 7 != 0; zigzag >>>= 7) {
      out.writeByte(zigzag | 0x80);
    }
    out.writeByte(zigzag);
  }

  private static byte[] bytes(Writer writer) throws IOException {
    ByteArrayOutputStream bytes = new ByteArrayOutputStream();
    writer.to(new DataOutputStream(bytes));
    return bytes.toByteArray();
  }
}
