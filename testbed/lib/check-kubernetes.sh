# shellcheck shell=bash
# Gives the manifests to a real API server, and then runs the containers of two pods as they say.
# Pod N has the address 127.0.0.(N+2).
# shellcheck disable=SC2154,SC2016  # check-deploy sets the variables, and jq has its own.

start_api_server() {
  openssl ecparam -name prime256v1 -genkey -noout -out accounts.key
  echo 'secret,admin,1,system:masters' >tokens.csv
  launch etcd etcd --data-dir etcd
  launch api kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certificates \
    --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
    --service-cluster-ip-range 10.96.0.0/24 --token-auth-file tokens.csv \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
    --service-account-issuer testbed --disable-admission-plugins ServiceAccount
  export KUBECONFIG=$PWD/kubeconfig KUBECACHEDIR=$PWD/kubecache
  jq -n '{apiVersion: "v1", kind: "Config", "current-context": "it",
    clusters: [{name: "it", cluster: {server: "https://127.0.0.1:6443", "certificate-authority": "certificates/apiserver.crt"}}],
    users: [{name: "it", user: {token: "secret"}}], contexts: [{name: "it", context: {cluster: "it", user: "it"}}]}' >kubeconfig
}

# manifests FILTER [JQ_OPTION...]: of the default manifests, or of those in the file $applied.
manifests() { jq -r "${@:2}" '(.items | INDEX("\(.kind)/\(.metadata.name)")) as $all
  | $all["StatefulSet/artemis"].spec as $set | $set.template as $pod
  | ($pod.spec.containers | INDEX(.name)) as $container | '"$1" "${applied:-manifests.json}"; }

# The manual's own commands, so that its Secret is the one that is tried.
apply_manifests() {
  local commands
  commands=$(sed -n '/^kubectl create secret/,/^```/p' "$checkout/docs/deployment.md" | grep -v -e '```' -e port-forward)
  (cd "$checkout" && bash -ec "$commands" >/dev/null)
  kubectl get statefulsets,services,secrets -o json >manifests.json
}

# try_pod NAMESPACE. The server checks more of a pod than of a template.
try_pod() {
  manifests '$pod + {apiVersion: "v1", kind: "Pod"} | .metadata.name = "artemis-0"
    | .spec.volumes += [$set.volumeClaimTemplates[].metadata | {name, persistentVolumeClaim: {claimName: .name}}]' |
    kubectl create --namespace "$1" --dry-run=server --warnings-as-errors -f - >/dev/null
}

check_services() {
  none "services that lead nowhere" manifests '.items[] | select(.kind == "Service" and .metadata.name != "kubernetes")
    | select(.spec.selector != $pod.metadata.labels
      or [.spec.ports[] | [.targetPort, .protocol]] - [$container[].ports[] | [.name, .protocol]] != []).metadata.name'
}

# It is applied over the default, as someone who changes to the wire would.
check_wire_manifests() {
  local applied=wire.json said
  said=$(kubectl apply -k "$deploy/kubernetes-wire" 2>&1) || die "the wire variant is not valid: $said"
  kubectl get statefulsets,services,secrets -o json >"$applied"
  kubectl create namespace unrestricted >/dev/null
  try_pod unrestricted
  if said=$(try_pod default 2>&1) || [[ $said != *'violates PodSecurity'*NET_RAW* ]]; then
    die "the restricted policy does not refuse the wire variant for NET_RAW: $said"
  fi
  check_services
  none "the wire variant has another image" manifests '$container.brokerscope.image | select(endswith("-wire") | not)'
  passed "an API server takes the wire variant, but not its pod under the restricted policy"
}

check_manifests() {
  eventually api kubectl get namespace default
  kubectl label namespace default pod-security.kubernetes.io/{enforce,warn}=restricted >/dev/null
  apply_manifests
  try_pod default
  check_wire_manifests
  kill -KILL "${pids[api]}" "${pids[etcd]}"
  wait "${pids[api]}" "${pids[etcd]}" 2>/dev/null || true

  check_services
  passed "an API server takes the manifests, and their pod under the restricted policy"
}

# pod_environment N CONTAINER: as the kubelet would make it.
pod_environment() {
  manifests 'reduce $container[$name].env[] as $it ({}; . as $known | .[$it.name] =
    if $it.valueFrom.secretKeyRef then
      $it.valueFrom.secretKeyRef | ($all["Secret/\(.name)"].data[.key] // error("no secret \(.)")) | @base64d
    elif $it.valueFrom then
      {"metadata.name": "artemis-\($n)", "status.podIP": "127.0.0.\($n + 2)"}[$it.valueFrom.fieldRef.fieldPath]
    else
      $it.value // "" | gsub("\\$\\((?<name>\\w+)\\)"; $known[.name] // error("no variable \(.name)"))
    end)' --argjson n "$1" --arg name "$2"
}

# The names that a cluster's DNS would have for pod N.
pod_names() {
  manifests '"127.0.0.\($n + 2) artemis-\($n).\($set.serviceName)",
    (.items[] | select(.spec.clusterIP == "None") | "127.0.0.\($n + 2) \(.metadata.name)")' --argjson n "$1"
}

probes_pass() {
  local url
  for url in $(manifests '$container.brokerscope | (.ports | INDEX(.name)) as $ports
    | (.startupProbe, .livenessProbe, .readinessProbe).httpGet | "\($ports[.port].containerPort)\(.path)"'); do
    fetch "http://127.0.0.$(($1 + 2)):$url" || return
  done
}

# create_sidecar NAME N [TARGET]
create_sidecar() {
  local environment listen
  environment=$(pod_environment "$2" brokerscope)
  # The pods share one network here, so each listens on its own address only.
  listen=$(image ENV | sed -n "s/^BROKERSCOPE_AGENT_LISTEN=0.0.0.0/127.0.0.$(($2 + 2))/p")
  create_container "$1" "$(jq --arg it "$listen" '.BROKERSCOPE_AGENT_LISTEN = $it' <<<"$environment")" \
    "$(manifests '$container.brokerscope.securityContext | "\(.runAsUser):\(.runAsGroup)"')" \
    "$(manifests '$container.brokerscope.volumeMounts[0].mountPath')" "${@:3}"
}

start_sidecar() {
  create_sidecar "sidecar-$1" "$1"
  inside "sidecar-$1" brokerscope doctor --offline >/dev/null
  start_container "sidecar-$1"
}

is_linked() {
  ask "$1" api/v1/cluster | jq -e '.members | length == 2 and all(.isLinked and (.reads | length) == 1)'
}

# The socket is opened at the start, and so needs no broker.
check_wire_sidecar() {
  local applied=wire.json user
  create_sidecar wire-on-default 0
  start_container wire-on-default
  timeout 30 tail --pid "${pids[wire-on-default]}" --sleep-interval 0.1 -f /dev/null || true
  grep -q CAP_NET_RAW wire-on-default.log || die "the default image does not ask for CAP_NET_RAW: $(<wire-on-default.log)"

  create_sidecar wire 0 wire
  start_container wire
  eventually wire probes_pass 0
  user=$(manifests '$container.brokerscope.securityContext.runAsUser')
  awk -v user="$user" '$8 == user { found = 1 } END { exit !found }' /proc/net/packet ||
    die "the user $user has no packet socket"
  none "it keeps a capability" sed -n '/^CapPrm:.*[1-9a-f]/p' "/proc/$(main_process wire)/status"
  stop_container wire
  passed "only the target wire gets a packet socket as the sidecar's user, and it keeps no capability"
}

check_pods() {
  local n environment
  { pod_names 0 && pod_names 1; } >>hosts
  for n in 0 1; do
    start_sidecar "$n"
    eventually "sidecar-$n" probes_pass "$n"
  done
  variable_of sidecar-0 BROKERSCOPE_TOKEN >prometheus/brokerscope-token
  passed "doctor --offline and the probes, with the sidecar's settings and no broker yet"

  for n in 0 1; do
    environment=$(pod_environment "$n" artemis)
    launch "artemis-$n" run_artemis "artemis-$n" "$environment"
  done
  for n in 0 1; do
    eventually "artemis-$n" grep AMQ221027 "artemis-$n.log"
    eventually "sidecar-$n" is_observing "sidecar-$n"
    eventually "sidecar-$n" is_linked "sidecar-$n"
  done
  eventually prometheus has_series 'memberlist_cluster_size == 2'
  passed "the brokers form a cluster, and so do their sidecars"

  for n in 0 1; do
    stop_container "sidecar-$n"
  done
  kill -KILL "${pids[artemis-0]}" "${pids[artemis-1]}"
  wait "${pids[artemis-0]}" "${pids[artemis-1]}" 2>/dev/null || true
}
