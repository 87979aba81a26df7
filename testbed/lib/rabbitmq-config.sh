# shellcheck shell=bash
# Prints the configuration files that depend on the options of `rabbitmq`.
# shellcheck disable=SC2034,SC2154  # That script shares these variables.

# Offsets from the first port. Node N adds N to each of these, and the balancer is node 0.
readonly AMQP=0 AMQP_TLS=4 STREAM=10 STREAM_TLS=14 HTTP=20 HTTP_TLS=24 DISTRIBUTION=30
readonly STICKY_STREAM=19

enabled_plugins() {
  local plugin names=''
  for plugin in ${plugins//,/ }; do
    names+=${names:+,}rabbitmq_${plugin#rabbitmq_}
  done
  echo "[$names]."
}

# rabbitmq.conf cannot hold a symmetric signing key.
advanced_config() {
  local key
  $logins || { echo '[].' && return; }
  key=$(printf 'the testbed signs its tokens with this key' | base64)
  cat <<CONF
[{rabbitmq_auth_backend_oauth2, [
  {resource_server_id, <<"rabbitmq">>},
  {key_config, [{signing_keys, #{<<"testbed">> =>
    {map, #{<<"kty">> => <<"oct">>, <<"alg">> => <<"HS256">>, <<"k">> => <<"$key">>}}}}]}
]}].
CONF
}

# node_conf N
node_conf() {
  local first=$((port + $1)) host=localhost verify=verify_none peer
  [[ $logins == false ]] || verify=verify_peer
  [[ $unreachable_names == false ]] || host=node$1.invalid
  cat <<CONF
listeners.tcp.1 = 127.0.0.1:$((first + AMQP))
stream.listeners.tcp.1 = 127.0.0.1:$((first + STREAM))
stream.advertised_host = $host
stream.advertised_port = $((first + STREAM))
management.tcp.ip = 127.0.0.1
management.tcp.port = $((first + HTTP))
distribution.listener.interface = 127.0.0.1
CONF
  [[ $series == 3.12 ]] || cat <<CONF
stream.replication.port_range.min = $((port + 50))
stream.replication.port_range.max = $((port + 99))
CONF
  [[ ,$plugins, != *,stomp,* ]] || echo "stomp.listeners.tcp.1 = 127.0.0.1:$((first + 7))"
  [[ -z $stats_interval ]] || echo "collect_statistics_interval = $stats_interval"
  [[ $tls == false ]] || cat <<CONF
listeners.ssl.1 = 127.0.0.1:$((first + AMQP_TLS))
stream.listeners.ssl.1 = 127.0.0.1:$((first + STREAM_TLS))
stream.advertised_tls_host = $host
stream.advertised_tls_port = $((first + STREAM_TLS))
ssl_options.cacertfile = $PWD/ca.pem
ssl_options.certfile = $PWD/server.pem
ssl_options.keyfile = $PWD/server.key
ssl_options.verify = $verify
management.ssl.ip = 127.0.0.1
management.ssl.port = $((first + HTTP_TLS))
management.ssl.cacertfile = $PWD/ca.pem
management.ssl.certfile = $PWD/server.pem
management.ssl.keyfile = $PWD/server.key
CONF
  [[ $logins == false ]] || cat <<CONF
ssl_options.fail_if_no_peer_cert = false
ssl_cert_login_from = common_name
auth_mechanisms.1 = PLAIN
auth_mechanisms.2 = AMQPLAIN
auth_mechanisms.3 = ANONYMOUS
auth_mechanisms.4 = EXTERNAL
auth_backends.1 = rabbit_auth_backend_internal
auth_backends.2 = rabbit_auth_backend_oauth2
CONF
  ((nodes > 1)) || return 0
  echo "cluster_formation.peer_discovery_backend = classic_config"
  for peer in $(seq "$nodes"); do
    echo "cluster_formation.classic_config.nodes.$peer = rabbit$peer@localhost"
  done
}

# proxy OFFSET NODE_OFFSET LAST_NODE
proxy() {
  local node
  echo "listen port$((port + $1))"
  echo "  bind 127.0.0.1:$((port + $1))"
  for node in $(seq "$3"); do
    echo "  server node$node 127.0.0.1:$((port + $2 + node))"
  done
}

haproxy_cfg() {
  local offset offsets=("$AMQP" "$STREAM" "$HTTP")
  [[ $tls == false ]] || offsets+=("$AMQP_TLS" "$STREAM_TLS" "$HTTP_TLS")
  # Redispatch skips a stopped node at once, which health checks would not.
  cat <<CONF
global
  maxconn 400
  nbthread 1
defaults
  mode tcp
  balance roundrobin
  retries 3
  option redispatch 1
  timeout connect 2s
  timeout client 1h
  timeout server 1h
CONF
  for offset in "${offsets[@]}"; do
    proxy "$offset" "$offset" "$nodes"
  done
  proxy "$STICKY_STREAM" "$STREAM" 1
}
