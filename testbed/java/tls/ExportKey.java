package tls;

import java.io.File;
import java.io.IOException;
import java.security.GeneralSecurityException;
import java.security.KeyStore;
import java.util.Base64;

/** Prints a private key as unencrypted PKCS#8, which keytool cannot do. */
final class ExportKey {
  private ExportKey() {}

  /** Takes the key store, its password and the key's alias. */
  public static void main(String[] args) throws GeneralSecurityException, IOException {
    char[] password = args[1].toCharArray();
    byte[] key =
        KeyStore.getInstance(new File(args[0]), password).getKey(args[2], password).getEncoded();
    System.out.println("-----BEGIN PRIVATE KEY-----");
    System.out.println(Base64.getMimeEncoder(64, new byte[] {'\n'}).encodeToString(key));
    System.out.println("-----END PRIVATE KEY-----");
  }
}
