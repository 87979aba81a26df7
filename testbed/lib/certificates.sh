# shellcheck shell=bash
# Makes an instance's own CA and certificates, in the working directory. Each function writes its
# PEM certificate last, so an interrupted run starts over.

readonly STORE_PASSWORD=testbed

# in_store FILE KEYTOOL_ARGUMENTS...
in_store() {
  local output
  output=$(keytool -J-XX:TieredStopAtLevel=1 -keystore "$1" -storepass "$STORE_PASSWORD" "${@:2}" 2>&1) ||
    die "keytool: $output"
}

# make_key ALIAS NAME KEYTOOL_ARGUMENTS...
make_key() {
  in_store tls/keys.p12 -genkeypair -alias "$1" -dname "CN=$2" -keyalg EC -groupname secp256r1 \
    -startdate -1d -validity 3650 "${@:3}"
}

# publish ALIAS
publish() {
  in_store tls/keys.p12 -exportcert -rfc -alias "$1" -file "tls/$1.pem"
  mv "tls/$1.pem" .
}

make_server_certificate() {
  [[ ! -f ca.pem ]] || return 0
  rm -rf tls {client,server}.{pem,key}
  mkdir tls
  make_key ca "testbed CA" -ext bc:critical=ca:true -ext ku:critical=keyCertSign
  # rustls refuses a server certificate that is itself a CA.
  make_key server localhost -signer ca -ext san=dns:localhost,ip:127.0.0.1 -ext eku=serverAuth
  publish ca
}

# export_key ALIAS
export_key() {
  java -XX:TieredStopAtLevel=1 "${testbed:?}/java/tls/ExportKey.java" \
    tls/keys.p12 "$STORE_PASSWORD" "$1" >"$1.key"
}

# For a server that cannot read a key store.
export_server_certificate() {
  [[ ! -f server.pem ]] || return 0
  export_key server
  publish server
}

make_client_certificate() {
  [[ ! -f client.pem ]] || return 0
  rm -f tls/trust.p12
  (in_store tls/keys.p12 -delete -alias client) 2>/dev/null || true
  make_key client client -signer ca -ext eku=clientAuth
  in_store tls/trust.p12 -importcert -noprompt -alias ca -file ca.pem
  export_key client
  publish client
}
