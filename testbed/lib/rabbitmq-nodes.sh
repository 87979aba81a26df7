# shellcheck shell=bash
# Starts and watches the processes of `rabbitmq`, whose DIR is the working directory.
# shellcheck disable=SC2154  # That script sets the variables.

# Gives the nodes and the command-line tools a port mapper and a cookie of their own.
enter_erlang() {
  local version
  version=$(<version)
  scripts=$(rabbitmq_scripts "$version")
  PATH=$(rabbitmq_home "$version")/bin:$PATH
  export HOME=$PWD LC_ALL=C.UTF-8 ERL_CRASH_DUMP_SECONDS=0 RABBITMQ_CONF_ENV_FILE=$PWD/none
  export ERL_EPMD_ADDRESS=127.0.0.1 ERL_EPMD_PORT=$((port + 40))
  export RABBITMQ_CTL_DIST_PORT_MIN=$((port + 41)) RABBITMQ_CTL_DIST_PORT_MAX=$((port + 49))
  # Otherwise Erlang starts a port mapper that outlives everything.
  export ERL_AFLAGS='-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}'
  # Stream replication has no setting for its address. The bytes spell "lo".
  [[ $OSTYPE != linux* ]] ||
    ERL_AFLAGS+=' -kernel inet_default_listen_options [{bind_to_device,<<108,111>>}]'
}

# start_node N
start_node() {
  local home=$PWD/node$1
  : >"node$1.log"
  # ALLOW_INPUT makes the script become the VM instead of its parent. Schedulers that are neither
  # pinned nor spinning let several nodes share few cores.
  start "node$1" env RABBITMQ_ALLOW_INPUT=true RABBITMQ_NODENAME="rabbit$1@localhost" \
    RABBITMQ_SCHEDULER_BIND_TYPE=u RABBITMQ_SCHEDULER_BUSY_WAIT_THRESHOLD=none \
    RABBITMQ_DIST_PORT=$((port + DISTRIBUTION + $1)) RABBITMQ_CONFIG_FILE="$home/rabbitmq.conf" \
    RABBITMQ_ADVANCED_CONFIG_FILE="$home/advanced.config" \
    RABBITMQ_ENABLED_PLUGINS_FILE="$home/enabled_plugins" \
    RABBITMQ_MNESIA_BASE="$home/data" RABBITMQ_LOG_BASE="$home/log" \
    "$scripts/rabbitmq-server" -noinput
}

# serves N
serves() {
  grep -q 'completed with' "node$1.log" && listening $((port + AMQP + $1))
}

# runs N. The port shows that the pid is not a stale one.
runs() {
  alive "node$1" && listening $((port + DISTRIBUTION + $1))
}
