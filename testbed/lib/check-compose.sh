# shellcheck shell=bash
# Checks deploy/compose.yaml, and runs its broker, agent and workload.
# shellcheck disable=SC2154,SC2016  # check-deploy sets the variables, and jq has its own.

compose() { jq -r "$1" compose.json; }

missing_mounts() {
  local path
  compose '.services[] | (.volumes[]? | select(.type == "bind").source), (.build // empty | "\(.context)/\(.dockerfile)")' |
    while read -r path; do
      [[ -f $path ]] || echo "$path"
    done
}

# Tempo and Grafana are not run, so this is all that shows that their files fit the rest.
loose_ends() {
  yq -o json "$deploy"/{compose/tempo,grafana/{datasources,dashboards}}.yaml |
    jq -rs --slurpfile compose compose.json --slurpfile dashboard "$deploy/grafana/brokerscope.json" '
      . as [$tempo, $sources, $providers] | $compose[0].services as $services
      | ($sources.datasources | INDEX(.uid)) as $source
      | "http://prometheus:\($services.prometheus.ports[0].target)" as $prometheus
      | ($tempo.distributor.receivers.otlp.protocols.http.endpoint | sub("0.0.0.0"; "http://tempo")) as $receiver
      | def same($what; $a; $b): select($a != $b) | "\($what) is \($a), not \($b)";
        same("the OTLP endpoint"; $services.brokerscope.environment.BROKERSCOPE_OTLP_ENDPOINT; $receiver),
        same("the URL of tempo"; $source.tempo.url; "http://tempo:\($tempo.server.http_listen_port)"),
        same("the source of the service graph"; $source[$source.tempo.jsonData.serviceMap.datasourceUid // ""].url; $prometheus),
        same("the remote write"; $tempo.metrics_generator.storage.remote_write[0].url; "\($prometheus)/api/v1/write"),
        same("the dashboard"; "\($providers.providers[0].options.path)/brokerscope.json";
          $services.grafana.volumes | map(select(.source | endswith(".json")).target)[0]),
        ($dashboard[0] | .. | .datasource?.uid? // empty
          | select(. != "${prometheus}" and $source[.] == null) | "no data source has the uid \(.)")'
}

check_compose_file() {
  docker-compose -f "$deploy/compose.yaml" config --format json >compose.json
  none "ports beyond loopback" compose '.services[].ports[]? | select(.host_ip != "127.0.0.1").published'
  none "no such file" missing_mounts
  none "Tempo or Grafana is miswired" loose_ends
  passed "docker compose config, its ports, its files and the addresses in them"
}

build_workload() {
  mkdir -p workload/artemis/opt
  ln -s "$(artemis_home)" workload/artemis/opt/activemq-artemis
  follow_stage "$deploy/compose/workload.Dockerfile" final context workload
}

run_demo_workload() {
  local dockerfile=$deploy/compose/workload.Dockerfile command
  mapfile -t command < <(image_setting "$dockerfile" CMD | jq -r '.[]')
  cd "workload/final$(image_setting "$dockerfile" WORKDIR)" && exec "${command[@]}"
}

# diverts [COMMAND]: how many the broker has, by a client of its own.
diverts() {
  printf '%s\n' "$@" 'manage resource=broker attribute=divertNames' |
    env -u JAVA_TOOL_OPTIONS "$testbed/workload" --port 61616 |
    jq -es 'if all(.ok) then last.result | length else error(tostring) end'
}

is_tapping() { ask agent api/v1/taps | jq -e '.taps | length > 0 and all(.inPlace)'; }

start_compose() {
  local healthcheck
  launch artemis run_artemis artemis "$(compose .services.artemis.environment)"
  create_container agent "$(compose .services.brokerscope.environment)" "$(image USER)" \
    "$(compose '.services.brokerscope.volumes[0].target')"
  inside agent brokerscope doctor --offline >/dev/null
  ! is_healthy agent 2>/dev/null || die "the health check passes with no agent"
  compose .configs.token.content >prometheus/brokerscope-token

  mapfile -t healthcheck < <(compose '.services.artemis.healthcheck.test[1:][]')
  eventually artemis "${healthcheck[@]}"
  start_container agent
  eventually agent is_healthy agent
  eventually agent is_observing agent
  eventually agent is_tapping
  inside agent brokerscope queues >/dev/null
  passed "doctor --offline, the health check, a tap and a command, with Compose's settings"
  finish workload-build
  launch workload run_demo_workload
}

stop_compose() {
  local count
  count=$(diverts)
  ((count > 0)) || die "the broker has no divert during a tap"
  stop_container agent
  count=$(diverts)
  ((count == 0)) || die "the agent left $count diverts on the broker"
  passed "SIGTERM ends the agent within 10 s, and removes its tap"
}

# Replies to address::queue pass the tap by, which gives the dashboard a loss to show. They are sent
# until the agent counts them, since it does not while its capture is in doubt.
has_a_loss() {
  ask agent metrics | grep '^brokerscope_dropped_total' && return
  diverts 'reply queue=shop.reply.pricing::shop.reply.pricing count=50'
  return 1
}
