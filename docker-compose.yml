# A whole fleet on one machine, on the CPU. It has no keys, so it is published on loopback only.
name: ggufleet

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-ggufleet: &ggufleet
  <<: *service
  pull_policy: build
  init: true
  read_only: true
  tmpfs: [/tmp]
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]
    interval: 10s
    timeout: 5s
    start_period: 30m

services:
  coordinator:
    <<: *ggufleet
    build: {context: ., dockerfile: coordinator/Dockerfile}
    command: [--worker-dns, "worker:50052", --sessions, "valkey://valkey:6379", --insecure]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8080:8080"]
    depends_on: [valkey, worker]
    stop_grace_period: 30s

  worker:
    <<: *ggufleet
    build: {context: ., dockerfile: worker/Dockerfile}
    command: ["${GGUFLEET_MODEL:-hf:HuggingFaceTB/SmolLM2-135M-Instruct}", --insecure]
    environment:
      GGUFLEET_DEVICE: cpu
      # These are passed on where they are set.
      GGUFLEET_CONTEXT:
      GGUFLEET_KV_TOKENS:
      GGUFLEET_MEMORY_FRACTION:
      GGUFLEET_THREADS:
      HF_TOKEN:
    volumes: [models:/cache/models, kernels:/cache/kernels]
    deploy: {replicas: 2}
    stop_grace_period: 30s

  valkey:
    <<: *service
    image: valkey/valkey:9.1
    user: valkey
    command: [valkey-server, --port, "6379", --dir, /data, --appendonly, "yes", --appendfsync, always]
    volumes: [sessions:/data]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./helm/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/ggufleet.json
    volumes:
      - ./monitoring/grafana-datasource.yml:/etc/grafana/provisioning/datasources/ggufleet.yml:ro
      - ./monitoring/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/ggufleet.yml:ro
      - ./helm/files/dashboard.json:/etc/grafana/dashboards/ggufleet.json:ro

volumes:
  kernels:
  models:
  prometheus:
  sessions:
