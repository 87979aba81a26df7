# shellcheck shell=bash
# Runs the image's files as an engine would: alone in a read-only root, as the image's user, with no
# new privileges and only its environment. A container is a folder, and its main process has the pid 1.
# shellcheck disable=SC2154  # check-deploy and checks.sh set the variables.

image() { image_setting "$deploy/Dockerfile" "$1"; }

# create_container NAME ENVIRONMENT USER VOLUME [TARGET]. ENVIRONMENT is a JSON object.
create_container() {
  local root=$1/root stage=stages/${5:-final}
  mkdir -p "$root" "$1/volume" "$stage"/{dev,proc}
  touch "$stage/etc/hosts"
  mount --bind -o ro "$stage" "$root"
  mount --rbind /dev "$root/dev"
  mount --bind -o ro /etc/hosts "$root/etc/hosts"
  # A new volume takes the owner and mode of the folder that it covers.
  cp -a "$root$4/." "$1/volume"
  mount --bind "$1/volume" "$root$4"
  { image ENV | tr '\n' '\0' && jq -j 'to_entries[] | "\(.key)=\(.value)\u0000"' <<<"$2"; } >"$1/environment"
  echo "$3" >"$1/user"
  [[ $3 =~ ^[1-9][0-9]*:[0-9]+$ ]] || die "$1 must run as a numbered user that is not root, not as '$3'"
}

# become NAME COMMAND...
become() {
  local environment user group
  mapfile -d '' environment <"$1/environment"
  IFS=: read -r user group <"$1/user"
  # Like runc, it holds its capabilities until the exec, which keeps those that the file has too.
  exec env -i "${environment[@]}" "$(type -P setpriv)" --no-new-privs --securebits +no_setuid_fixup \
    "$(type -P unshare)" --pid --fork --mount-proc --root "$1/root" \
    --wd "$(image WORKDIR)" --setuid "$user" --setgid "$group" "${@:2}"
}

inside() { (become "$@"); }

start_container() {
  local command
  mapfile -t command < <({ image ENTRYPOINT && image CMD; } | jq -r '.[]')
  launch "$1" become "$1" "${command[@]}"
}

is_healthy() {
  local command
  mapfile -t command < <(image HEALTHCHECK | sed 's/.*CMD //' | jq -r '.[]')
  ((${#command[@]} > 0)) || die "the image needs a health check in exec form"
  inside "$1" "${command[@]}"
}

main_process() { grep -ls "^PPid:.${pids[$1]}$" /proc/[0-9]*/status | cut -d / -f 3; }

# stop_container NAME: with SIGTERM, after which it has 10 s to end well.
stop_container() {
  local main
  main=$(main_process "$1") || true
  kill -TERM "$main"
  timeout 10 tail --pid "$main" --sleep-interval 0.1 -f /dev/null || die "$1 still runs 10 s after SIGTERM"
  finish "$1"
}

is_observing() {
  ask "$1" api/v1/brokers | jq -e '[.brokers[].status] == ["OBSERVING"]'
}

variable_of() { tr '\0' '\n' <"$1/environment" | sed -n "s/^$2=//p" | tail -n 1; }

# ask NAME PATH: of its API, with its token.
ask() {
  local listen
  listen=$(variable_of "$1" BROKERSCOPE_AGENT_LISTEN)
  fetch --oauth2-bearer "$(variable_of "$1" BROKERSCOPE_TOKEN)" "http://${listen/0.0.0.0/127.0.0.1}/$2"
}
