# shellcheck shell=bash
# Checks the alert rules and the dashboard's queries, on a Prometheus with Compose's configuration.
# shellcheck disable=SC2154,SC2016  # check-deploy sets the variables, and jq has its own.

prometheus_api() { fetch "http://127.0.0.1:9090/api/v1/$1" "${@:2}"; }

start_prometheus() {
  local said
  cp -R "$deploy/prometheus" .
  touch prometheus/brokerscope-token
  # The manual's one block of YAML is a job for Prometheus.
  sed -n '/^scrape_configs:/,/^```/{/^```/!p}' "$checkout/docs/grafana.md" | grep . >prometheus/manual.yaml
  said=$(promtool check config prometheus/{prometheus,manual}.yaml 2>&1) || die "$said"
  said=$(promtool test rules prometheus/alerts.test.yaml 2>&1) || die "$said"
  none "alerts that no test fires" comm -23 <(yq '.groups[].rules[].alert' prometheus/alerts.yaml | sort) \
    <(yq '.tests[].alert_rule_test[] | select(.exp_alerts).alertname' prometheus/alerts.test.yaml | sort)
  passed "promtool takes the configuration and the rules, and their tests pass"
  started_at=$EPOCHSECONDS
  launch prometheus prometheus --config.file prometheus/prometheus.yaml --storage.tsdb.path prometheus/data \
    --web.listen-address 127.0.0.1:9090
}

# has_series QUERY: whether it gave a number at any time in this run.
has_series() {
  prometheus_api query_range --data-urlencode "query=$1" -d "start=$started_at&end=$EPOCHSECONDS&step=1" |
    jq -e '[.data.result[].values[][1]] | any(. != "NaN")' >/dev/null
}

# As Grafana sends them with "All" chosen. A variable's query becomes one for its label's values.
dashboard_queries() {
  jq -r '(.panels[].targets[]?.expr // empty),
    (.templating.list[] | select(.type == "query").query
      | sub("^label_values\\((?<of>.*), (?<label>\\w+)\\)$"; "count(\(.of)) by (\(.label)) unless on (\(.label)) vector(1)"))
    | gsub("\\$(broker|route)\\b"; ".*") | gsub("\\$__rate_interval"; "20s")' "$deploy/grafana/brokerscope.json"
}

queries_have_data() {
  local query
  while read -r query; do
    has_series "$query" || die "no data for $query"
  done <queries
}

# A misspelt state in a pattern, or a misspelt metric in a rule, would only match less.
unknown_names() {
  {
    prometheus_api label/__name__/values | jq -r '.data[]'
    fetch http://brokerscope:7420/openapi.json | jq -r '.. | .enum? // empty | arrays[]'
    # No run crashes an actor, so this one is taken from the manual.
    grep -o 'actor_restarts_total' "$checkout/docs/api.md" | sed 's/^/brokerscope_/'
  } | sort -u >names
  { cat queries && yq '.groups[].rules[].expr' prometheus/alerts.yaml; } |
    grep -oE '\b((brokerscope|memberlist|shard)_\w+|[A-Z_]{4,})\b' | sort -u | comm -23 - names
}

check_queries() {
  dashboard_queries >queries
  [[ -s queries ]] || die "the dashboard has no query"
  eventually workload queries_have_data
  none "the agent has no such metric, state or finding" unknown_names
  passed "all $(wc -l <queries) PromQL queries of the dashboard have data, and the rules name real series"
}

undocumented_attributes() {
  local name
  grep -ohE '\b(span|resource)\.[a-z_.]+[a-z]' "$deploy/grafana/brokerscope.json" "$checkout/docs/grafana.md" |
    cut -d . -f 2- | sort -u | while read -r name; do
    grep -qF -e "\`$name\`" -e "\`$name =" "$checkout/docs/spans.md" || echo "$name"
  done
}
