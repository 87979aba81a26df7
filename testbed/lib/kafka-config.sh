# shellcheck shell=bash
# Prints the configuration that depends on the options of `kafka`.
# shellcheck disable=SC2016,SC2154  # That script sets the variables, and a password has a dollar.

# Offsets from the first port, for node 1. Nodes 2 and 3 follow it.
readonly PLAINTEXT=0 SASL_SSL=3 SASL_PLAINTEXT=6 CONTROLLER=9
readonly USERS=(admin:admin observer:observer 'odd:p@ss:w/rd%$x')

# port_of OFFSET N
port_of() { echo $((port + $1 + $2 - 1)); }

security() {
  local user listener logins='' modules=org.apache.kafka.common.security
  for user in "${USERS[@]}"; do
    logins+=" user_${user%%:*}=\"${user#*:}\""
  done
  cat <<CONF
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS;User:admin;User:CN=client
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER
listener.name.ssl.ssl.client.auth=required
ssl.truststore.type=PEM
ssl.truststore.location=ca.pem
ssl.keystore.type=PEM
ssl.keystore.location=tls/server-with-key.pem
CONF
  for listener in listener.name.sasl_{ssl,plaintext}; do
    cat <<CONF
$listener.plain.sasl.jaas.config=$modules.plain.PlainLoginModule required$logins;
$listener.scram-sha-256.sasl.jaas.config=$modules.scram.ScramLoginModule required;
$listener.scram-sha-512.sasl.jaas.config=$modules.scram.ScramLoginModule required;
$listener.oauthbearer.sasl.jaas.config=$modules.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";
$listener.oauthbearer.connections.max.reauth.ms=3600000
CONF
  done
}

# server_properties N
server_properties() {
  local peer voters='' listeners stray='' astray=''
  for peer in $(seq "$nodes"); do
    voters+=${voters:+,}$peer@127.0.0.1:$(port_of "$CONTROLLER" "$peer")
  done
  listeners=PLAINTEXT://127.0.0.1:$(port_of "$PLAINTEXT" "$1")
  if $secure; then
    listeners+=,SASL_SSL://127.0.0.1:$(port_of "$SASL_SSL" "$1")
    listeners+=,SASL_PLAINTEXT://127.0.0.1:$(port_of "$SASL_PLAINTEXT" "$1")
    ((nodes > 1)) || listeners+=,SSL://127.0.0.1:$(port_of "$SASL_SSL" 2)
    security
  fi
  if ((nodes == 1)); then
    stray=,ASTRAY://127.0.0.1:$(port_of "$PLAINTEXT" 2)
    astray=,ASTRAY://127.0.0.1:$(port_of "$PLAINTEXT" 3)
  fi
  cat "$testbed/etc/kafka.properties" - <<CONF
node.id=$1
log.dirs=node$1/data
controller.quorum.voters=$voters
listeners=$listeners$stray,CONTROLLER://127.0.0.1:$(port_of "$CONTROLLER" "$1")
advertised.listeners=$listeners$astray
default.replication.factor=$nodes
offsets.topic.replication.factor=$nodes
transaction.state.log.replication.factor=$nodes
share.coordinator.state.topic.replication.factor=$nodes
# A lone node has no successor, so a busy machine should not cost it its partitions.
broker.session.timeout.ms=$((nodes > 1 ? 3000 : 9000))
CONF
}
