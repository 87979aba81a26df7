# shellcheck shell=bash
# What the parts of check-deploy share. Logs are in the working directory.

passed() { printf '%3d s  ok: %s\n' "$SECONDS" "$*"; }

# launch NAME COMMAND...: whatever still runs ends with the process namespace.
launch() {
  "${@:2}" </dev/null >"$1.log" 2>&1 &
  pids[$1]=$!
}
declare -A pids

# finish NAME: waits for what was launched, which must succeed.
finish() { wait "${pids[$1]}" || die "$1 failed: $(tail -n 20 "$1.log")"; }

# eventually NAME CHECK...: until CHECK succeeds, for as long as NAME runs.
eventually() {
  local deadline=$((SECONDS + 120)) said
  until said=$("${@:2}" 2>&1); do
    if ! kill -0 "${pids[$1]}" 2>/dev/null || ((SECONDS > deadline)); then
      tail -n 20 "$1.log" >&2
      die "waited in vain on $1 for: ${*:2}${said:+$'\n'$said}"
    fi
    sleep 0.5
  done
}

fetch() { curl --silent --show-error --fail-with-body --noproxy '*' --max-time 10 "$@"; }

# none MESSAGE COMMAND...: COMMAND lists faults.
none() {
  local faults
  faults=$("${@:2}") || die "this failed: ${*:2}"
  [[ -z $faults ]] || die "$1: $faults"
}

# run_artemis DIR ENVIRONMENT: becomes the broker that the official image makes of these variables,
# which are a JSON object.
run_artemis() {
  local options
  read -r -a options < <(jq -r '"--user \(.ARTEMIS_USER) --password \(.ARTEMIS_PASSWORD) \(.EXTRA_ARGS)"' <<<"$2")
  mkdir -p "$1/lost+found"
  cd "$1" || return
  "$(artemis_home)/bin/artemis" create --silent --require-login "${options[@]}" .
  exec bin/artemis run
}
