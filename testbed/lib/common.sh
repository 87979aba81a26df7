# shellcheck shell=bash
# What every testbed script shares: where things are kept, and how a server is started.

testbed=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${BROKERSCOPE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/brokerscope}
[[ $cache == /* ]] || cache=$PWD/$cache

readonly ARTEMIS_VERSION=2.40.0 RABBITMQ_VERSION=4.2.5 JAEGER_VERSION=1.47.0 JAVA_AGENT_VERSION=2.34.0
readonly OLDER_RABBITMQ_VERSIONS=(3.12.13 3.13.7 4.1.3)
readonly WEB_TOOLS=(biome=2.4.10 typescript=5.9.3)
readonly AUDIT_TOOLS=(cargo-deny=0.19)
readonly DEPLOY_TOOLS=(actionlint=1.7 docker-compose=5 etcd=3 go-yq=4 kubernetes-client=1.34 kubernetes-server=1.34)

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# A build's directory is named after its sources, so an edit causes a new build and never
# changes files under a running JVM.
fingerprint() {
  cat "$@" | cksum | cut -d ' ' -f 1
}

# artemis_release VERSION
artemis_release() { echo "$cache/artemis-$1"; }
artemis_home() { artemis_release "$ARTEMIS_VERSION"; }
workload_classes() { echo "$cache/workload-$(fingerprint "$testbed"/java/{common,workload}/*.java)"; }
embedded_home() { echo "$cache/artemis-2.57-$(fingerprint "$testbed"/java/embedded/{*.java,pom.xml})"; }
# rabbitmq_home VERSION
rabbitmq_home() { echo "$cache/rabbitmq-$1"; }
rabbitmq_clients() { echo "$cache/rabbitmq-clients-$(fingerprint "$testbed/java/rabbitmq/pom.xml")"; }
rabbitmq_workload_classes() {
  echo "$cache/rabbitmq-workload-$(fingerprint "$testbed"/java/{common,rabbitmq}/*)"
}
# kafka_jars FOLDER: those that the pom in that folder of java/ lists.
kafka_jars() { echo "$cache/kafka-$(fingerprint "$testbed/java/$1/pom.xml")"; }
kafka_clients() { echo "$cache/kafka-clients-$(fingerprint "$testbed/java/kafka/pom.xml")"; }
kafka_workload_classes() { echo "$cache/kafka-workload-$(fingerprint "$testbed"/java/{common,kafka}/*)"; }
jaeger_home() { echo "$cache/jaeger-$JAEGER_VERSION"; }
java_agent_home() { echo "$cache/java-agent-$JAVA_AGENT_VERSION"; }
audit_tools() { echo "$cache/audit-tools-$(fingerprint <<<"${AUDIT_TOOLS[*]}")"; }
prometheus_home() { echo "$cache/prometheus"; }
web_tools() { echo "$cache/web-tools-$(fingerprint <<<"${WEB_TOOLS[*]}")"; }
deploy_tools() { echo "$cache/deploy-tools-$(fingerprint <<<"${DEPLOY_TOOLS[*]}")"; }

# rabbitmq_version SERIES: prints the release that stands for a series such as 4.1.
rabbitmq_version() {
  local version
  for version in "$RABBITMQ_VERSION" "${OLDER_RABBITMQ_VERSIONS[@]}"; do
    [[ ${version%.*} != "$1" ]] || { echo "$version" && return; }
  done
  die "RabbitMQ's version is 3.12, 3.13, 4.1 or 4.2"
}

# rabbitmq_scripts VERSION: prints the folder of RabbitMQ's own scripts, or fails. What Linux
# packages put on the PATH are wrappers that switch to the service's user.
rabbitmq_scripts() {
  local server
  if [[ -f $(rabbitmq_home "$1")/whole ]]; then
    echo "$(rabbitmq_home "$1")/lib/rabbitmq/sbin"
  elif [[ -x /usr/lib/rabbitmq/bin/rabbitmq-server ]]; then
    echo /usr/lib/rabbitmq/bin
  else
    server=$(command -v rabbitmq-server) && dirname "$server"
  fi
}

find_haproxy() { PATH=$PATH:/usr/sbin command -v haproxy; }
find_ip() { PATH=$PATH:/usr/sbin command -v ip; }

# check_port OPTION VALUE
check_port() {
  if [[ ! $2 =~ ^[1-9][0-9]{0,4}$ ]] || (($2 > 65535)); then
    die "$1 needs a port from 1 to 65535"
  fi
}

# signal_at_eof SIGNAL: this process gets SIGNAL when its standard input ends. Keeps descriptor 9.
signal_at_eof() {
  exec 8<&0
  exec 9> >(exec "$testbed/lib/lifeline" $$ "$1" >/dev/null 2>&1)
  exec 8<&- </dev/null
}

# serve UNTIL_EOF COMMAND...: becomes COMMAND, so that the caller's child is the server itself.
serve() {
  local until_eof=$1
  shift
  if $until_eof; then
    signal_at_eof KILL
  fi
  exec "$@"
}

# run_workload CLASSPATH [--tuned] ARGUMENTS...: becomes the workload's JVM.
run_workload() {
  local classpath=$1 jvm=(-XX:TieredStopAtLevel=1 -XX:+UseSerialGC)
  shift
  if [[ ${1-} == --tuned ]]; then
    jvm=(-XX:+UseParallelGC -Xms1G)
    shift
  fi
  if [[ ${1-} == --traces-to ]]; then
    add_java_agent "$2"
    shift 2
  fi
  exec java "${jvm[@]}" -XX:-UsePerfData -Dfile.encoding=UTF-8 -Djava.net.preferIPv4Stack=true \
    -cp "$classpath" workload.Main "$@"
}

# add_java_agent URL adds OpenTelemetry's agent to the caller's array `jvm`. With its default queue
# the agent drops half the spans of a saturated client.
add_java_agent() {
  "$testbed/setup" java-agent
  jvm+=("-javaagent:$(java_agent_home)/opentelemetry-javaagent.jar" -Dotel.javaagent.logging=none
    "-Dotel.exporter.otlp.endpoint=$1" -Dotel.metrics.exporter=none -Dotel.logs.exporter=none
    -Dotel.bsp.max.queue.size=65536 -Xshare:off)
}
