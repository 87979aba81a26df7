# shellcheck shell=bash
# Starts servers that end with this script, and watches them. Their logs and the folder run/ are in
# the working directory.
# shellcheck disable=SC2154  # common.sh sets the variables.

listening() { (exec 3<>"/dev/tcp/127.0.0.1/$1") 2>/dev/null; }

# alive NAME. A process whose starter has gone may stay a zombie, if nothing adopts and reaps it.
# A zombie keeps its ports until its last thread ends.
alive() {
  local pid
  { read -r pid <"run/$1.pid" && kill -0 "$pid"; } 2>/dev/null &&
    [[ $(grep -cs -e '^State:.Z' -e '^Threads:.1$' "/proc/$pid/status") != 2 ]]
}

# start NAME COMMAND...: in a process group of its own, out of the reach of Ctrl-C.
start() {
  set -m
  "$testbed/lib/tethered" run/tether "${@:2}" </dev/null >"$1.log" 2>&1 &
  set +m
  echo "$!" >"run/$1.pid"
  disown
}

# await NAME CHECK...
await() {
  local deadline=$((SECONDS + 180))
  until "${@:2}"; do
    if ! alive "$1" || ((SECONDS > deadline)); then
      tail -n 20 "$1.log" >&2
      die "$1 did not start"
    fi
    sleep 0.1
  done
}

await_end() {
  while alive "$1"; do sleep 0.05; done
}

# require_free FIRST LAST. A stranger on one of these ports would pass for a server that is ready.
require_free() {
  local taken
  for taken in $(seq "$1" "$2"); do
    ! listening "$taken" || die "port $taken is in use"
  done
}

# supervise UNTIL_EOF SHAPE: comes before any `start`. SHAPE is kept for `enter_run`.
supervise() {
  trap 'exit 0' INT TERM
  if $1; then
    signal_at_eof TERM
  fi
  rm -rf run
  mkdir run
  mkfifo run/tether
  exec 6<>run/tether
  trap stop_all EXIT
  echo $$ >run/main.pid
  echo "$2" >run/shape
}

stop_all() {
  local file
  trap '' INT TERM
  exec 6>&-
  for file in run/*.pid; do
    [[ $file == run/main.pid ]] || await_end "$(basename "$file" .pid)"
  done
  rm -rf run
}

ready_until_signal() {
  echo ready
  # Nothing is ever written, so only a signal ends this.
  read -r -u 6 _
}

# enter_run DIR VERB N: enters a run in order to control its node N, and sets port and nodes.
enter_run() {
  # shellcheck disable=SC2034  # The caller uses the port.
  { cd "$1" && read -r port nodes <run/shape && alive main; } 2>/dev/null || die "nothing runs in $1"
  [[ $3 =~ ^[1-$nodes]$ ]] || die "$2 needs a node from 1 to $nodes"
}
