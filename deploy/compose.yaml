# A demonstration: docker compose -f deploy/compose.yaml up --build
# Its logins are known to all, so every port is published on loopback only.
name: brokerscope

services:
  artemis:
    image: apache/activemq-artemis:2.40.0
    environment:
      ARTEMIS_USER: admin
      ARTEMIS_PASSWORD: admin
      EXTRA_ARGS: --no-web --nio --no-autotune --java-memory 512M
    ports: ["127.0.0.1:61616:61616"]
    healthcheck:
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/61616"]
      interval: 5s
      start_period: 2m

  brokerscope:
    image: brokerscope
    pull_policy: build
    build: { context: .., dockerfile: deploy/Dockerfile }
    hostname: brokerscope
    environment:
      BROKERSCOPE_BROKER_URLS: tcp://artemis:61616
      BROKERSCOPE_BROKER_USER: admin
      BROKERSCOPE_BROKER_PASSWORD: admin
      BROKERSCOPE_TOKEN: ${BROKERSCOPE_TOKEN:-demo}
      BROKERSCOPE_ADMIN_TOKEN: ${BROKERSCOPE_ADMIN_TOKEN:-demo-admin}
      BROKERSCOPE_OTLP_ENDPOINT: http://tempo:4318
      BROKERSCOPE_CONSOLE_GRAFANA_URL: http://localhost:3000
      BROKERSCOPE_CONFIG_TOML: |
        [[broker]]
        capture = "tap"
        tap_temporary_queues = true
        sample_interval = "500ms"

        [[broker.route]]
        request = "*.request"
        reply = ["shop.reply.*"]
        deadline = "3s"
        requester = "shop"
    ports: ["127.0.0.1:7420:7420"]
    volumes: ["brokerscope:/data"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 256m
    stop_grace_period: 15s
    depends_on:
      artemis: { condition: service_healthy }

  workload:
    build: { context: .., dockerfile: deploy/compose/workload.Dockerfile }
    # It connects to loopback only.
    network_mode: service:artemis
    # It ends after an hour.
    restart: unless-stopped
    depends_on:
      # Most of its failures come in its first seconds, and need the tap.
      brokerscope: { condition: service_healthy }

  tempo:
    image: grafana/tempo:2.8.2
    command: ["-config.file=/etc/tempo.yaml"]
    volumes:
      - ./compose/tempo.yaml:/etc/tempo.yaml:ro
      - tempo:/var/tempo

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      # Tempo writes the service graph's series.
      - --web.enable-remote-write-receiver
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus/prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    configs:
      - { source: token, target: /etc/prometheus/brokerscope-token }

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      # A viewer may not use Explore, where traces open.
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/brokerscope.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/brokerscope.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/brokerscope.yaml:ro
      - ./grafana/brokerscope.json:/etc/grafana/dashboards/brokerscope.json:ro
    depends_on: [prometheus, tempo]

configs:
  token:
    content: ${BROKERSCOPE_TOKEN:-demo}

volumes:
  brokerscope:
  prometheus:
  tempo:
