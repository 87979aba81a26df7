# shellcheck shell=bash
# What every testbed script shares: where things are kept, and how a server is started.

testbed=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${BROKERSCOPE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/brokerscope}
[[ $cache == /* ]] || cache=$PWD/$cache

readonly ARTEMIS_VERSION=2.40.0 JAEGER_VERSION=1.75.0

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

# A build's directory is named after its sources, so an edit causes a new build and never
# changes files under a running JVM.
fingerprint() {
  cat "$@" | cksum | cut -d ' ' -f 1
}

artemis_home() { echo "$cache/artemis-$ARTEMIS_VERSION"; }
workload_classes() { echo "$cache/workload-$(fingerprint "$testbed"/java/workload/*.java)"; }
embedded_home() { echo "$cache/artemis-2.57-$(fingerprint "$testbed"/java/embedded/{*.java,pom.xml})"; }
jaeger_home() { echo "$cache/jaeger-$JAEGER_VERSION"; }

# check_port OPTION VALUE
check_port() {
  if [[ ! $2 =~ ^[1-9][0-9]{0,4}$ ]] || (($2 > 65535)); then
    die "$1 needs a port from 1 to 65535"
  fi
}

# serve UNTIL_EOF COMMAND...: becomes COMMAND, so that the caller's child is the server itself.
serve() {
  local until_eof=$1
  shift
  if $until_eof; then
    exec 8<&0
    exec 9> >(exec "$testbed/lib/lifeline" $$ >/dev/null 2>&1)
    exec 8<&- </dev/null
  fi
  exec "$@"
}
