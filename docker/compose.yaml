# Stocktake on one machine. Run ./passwords.sh first; see docs/deployment.md.
name: stocktake

x-service: &service
  restart: unless-stopped
  logging:
    driver: local  # Rotates, as the default driver does not.

x-probe: &probe
  interval: 5s
  timeout: 5s
  retries: 12
  start_period: 60s

x-stocktake: &stocktake
  <<: *service
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  stop_grace_period: 30s
  environment:
    STOCKTAKE_BROKER: kafka://stocktake:${BROKER_PASSWORD:?run docker/passwords.sh}@redpanda:9092
    STOCKTAKE_CLICKHOUSE: clickhouse://stocktake:${CLICKHOUSE_PASSWORD:?run docker/passwords.sh}@clickhouse:9000/stocktake
    STOCKTAKE_POSTGRES: postgresql://stocktake:${POSTGRES_PASSWORD:?run docker/passwords.sh}@postgres:5432/stocktake

x-after-migration: &after-migration
  <<: *stocktake
  depends_on:
    migrate: {condition: service_completed_successfully}
  healthcheck:
    <<: *probe
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:6066/readyz')"]

services:
  redpanda:
    <<: *service
    image: redpandadata/redpanda:v26.2.1
    command:
      - redpanda
      - start
      # This mode runs in any container, but skips syncing and creates topics unasked. Undo both.
      - --mode=dev-container
      - --unsafe-bypass-fsync=false
      - --set
      - redpanda.write_caching_default=false
      - --set
      - redpanda.auto_create_topics_enabled=false
      - --set
      - redpanda.enable_sasl=true
      - --set
      - redpanda.sasl_mechanisms=[SCRAM,PLAIN]
      - --set
      - redpanda.superusers=[stocktake]
      - --smp=1
      - --memory=2G
      - --kafka-addr=internal://0.0.0.0:9092,external://0.0.0.0:19092
      - --advertise-kafka-addr=internal://redpanda:9092,external://127.0.0.1:${BROKER_PORT:-19092}
    environment:
      RP_BOOTSTRAP_USER: stocktake:${BROKER_PASSWORD:?run docker/passwords.sh}
    ports: ["127.0.0.1:${BROKER_PORT:-19092}:19092"]
    volumes: [redpanda:/var/lib/redpanda/data]
    healthcheck:
      <<: *probe
      test: [CMD, rpk, cluster, health, --exit-when-healthy]

  clickhouse:
    <<: *service
    image: clickhouse:26.3.20.7
    environment:
      CLICKHOUSE_USER: stocktake
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?run docker/passwords.sh}
    ports: ["127.0.0.1:${CLICKHOUSE_PORT:-19000}:9000"]
    volumes: [clickhouse:/var/lib/clickhouse]
    ulimits:
      nofile: 262144
    healthcheck:
      <<: *probe
      # Not loopback, where the image's temporary first-start server answers.
      test: [CMD, wget, -q, --spider, "http://clickhouse:8123/ping"]

  postgres:
    <<: *service
    image: postgres:18.6
    environment:
      POSTGRES_USER: stocktake
      POSTGRES_DB: stocktake
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run docker/passwords.sh}
    ports: ["127.0.0.1:${POSTGRES_PORT:-15432}:5432"]
    volumes: [postgres:/var/lib/postgresql]
    shm_size: 256mb
    healthcheck:
      <<: *probe
      # Over TCP, since the image's temporary first-start server listens only on a socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, stocktake, -d, stocktake]

  migrate:
    <<: *stocktake
    command: [migrate]
    restart: on-failure:5
    depends_on:
      redpanda: {condition: service_healthy}
      clickhouse: {condition: service_healthy}
      postgres: {condition: service_healthy}

  inventory:
    <<: *after-migration
    command: [worker, inventory, --port, "6066", --bind, 0.0.0.0]

  registry:
    <<: *after-migration
    command: [worker, registry, --port, "6066", --bind, 0.0.0.0]

  gateway:
    <<: *after-migration
    command: [gateway, --listen, "0.0.0.0:8443", --name, "${GATEWAY_NAME:-localhost}", --port, "6066"]
    ports: ["${GATEWAY_ADDRESS:-127.0.0.1}:${GATEWAY_PORT:-8443}:8443"]
    volumes: [gateway:/var/lib/stocktake]  # The certificate authority.

  web:
    <<: *after-migration
    command: [web, --listen, "0.0.0.0:8080", --plain-http]
    ports: ["127.0.0.1:${WEB_PORT:-8080}:8080"]
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]

volumes:
  redpanda:
  clickhouse:
  postgres:
  gateway:
