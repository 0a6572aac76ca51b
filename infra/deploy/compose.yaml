# docker compose up                  the stack
# docker compose --profile demo up   with a sample issuer, sample servers and scripted agents
# ../../docs/deploy.md is the manual.
name: customs

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-customs: &customs
  <<: *confined
  image: mcp-customs:local
  pull_policy: never  # `secrets` builds it
  restart: unless-stopped
  init: true
  read_only: true
  tmpfs: [/tmp]
  stop_grace_period: 30s
  volumes:
    - ./customs:/etc/customs:ro
    - customs-secrets:/run/secrets:ro
    - data:/var/lib/customs/data
    - keys:/var/lib/customs/keys

x-kafka: &kafka
  <<: *confined
  image: apache/kafka:4.1.2

x-timing: &timing
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 90s

x-probe: &probe |
  import http.client, sys
  connection = http.client.HTTPConnection("127.0.0.1:8081")
  connection.request("GET", sys.argv[1])
  sys.exit(connection.getresponse().status != 200)

services:
  # Makes the passwords that are missing. `docker compose run --rm secrets NAME` prints one.
  secrets:
    <<: *confined
    image: mcp-customs:local
    pull_policy: build
    build: {context: ../.., dockerfile: infra/deploy/Dockerfile}
    entrypoint: [sh, /setup/secrets.sh]
    user: "0:0"  # so that no service can change a password
    network_mode: none
    volumes:
      - ./setup:/setup:ro
      - passwords:/secrets/all
      - customs-secrets:/secrets/customs
      - kafka-secrets:/secrets/kafka
      - clickhouse-users:/secrets/clickhouse
      - postgres-secrets:/secrets/postgres

  kafka:
    <<: *kafka
    command: [bash, /setup/start.sh]
    restart: unless-stopped
    stop_grace_period: 30s
    ports: ["127.0.0.1:9094:9094"]
    volumes:
      - ./kafka:/setup:ro
      - kafka-secrets:/run/secrets:ro
      - kafka:/var/lib/kafka/data
    healthcheck:
      <<: *timing
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/9092"]
    depends_on:
      secrets: {condition: service_completed_successfully}

  kafka-acls:
    <<: *kafka
    command: [bash, /setup/acls.sh]
    volumes:
      - ./kafka:/setup:ro
      - kafka-secrets:/run/secrets:ro
    depends_on:
      kafka: {condition: service_healthy}

  clickhouse:
    image: clickhouse/clickhouse-server:26.8.34.13
    environment:
      CLICKHOUSE_SKIP_USER_SETUP: "1"  # setup/accounts.xml has the accounts, and removes `default`
    restart: unless-stopped
    stop_grace_period: 30s
    ulimits:
      nofile: {soft: 262144, hard: 262144}
    ports: ["127.0.0.1:8123:8123"]
    volumes:
      - ./clickhouse/logs.xml:/etc/clickhouse-server/config.d/logs.xml:ro
      - clickhouse-users:/etc/clickhouse-server/users.d:ro
      - clickhouse:/var/lib/clickhouse
    healthcheck:
      <<: *timing
      test: [CMD, wget, -q, -Y, "off", -O, "-", "http://127.0.0.1:8123/ping"]
    depends_on:
      secrets: {condition: service_completed_successfully}

  postgres:
    image: postgres:17.6-bookworm
    environment:
      POSTGRES_USER: customs
      POSTGRES_PASSWORD_FILE: /run/secrets/postgres-customs
    restart: unless-stopped
    stop_grace_period: 30s
    volumes:
      - postgres-secrets:/run/secrets:ro
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *timing
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/5432"]
    depends_on:
      secrets: {condition: service_completed_successfully}

  gateway:
    <<: *customs
    command: [customs, gateway]
    ports: ["127.0.0.1:8080:8080"]
    extra_hosts: ["host.docker.internal:host-gateway"]
    healthcheck:
      <<: *timing
      test: [CMD, python, -I, -c, *probe, /readyz]
    depends_on:
      kafka-acls: {condition: service_completed_successfully}
      postgres: {condition: service_healthy}

  processors:
    <<: *customs
    command: [customs, processors, --health-listen, "0.0.0.0:8081"]
    healthcheck:
      <<: *timing
      test: [CMD, python, -I, -c, *probe, /healthz]
    depends_on:
      kafka-acls: {condition: service_completed_successfully}
      clickhouse: {condition: service_healthy}

  console:
    <<: *customs
    command: [customs, console]
    ports: ["127.0.0.1:8081:8081"]
    healthcheck:
      <<: *timing
      test: [CMD, python, -I, -c, *probe, /readyz]
    depends_on:
      processors: {condition: service_healthy}

  demo:
    <<: *customs
    profiles: [demo]
    command: [customs, demo, --attach]
    network_mode: service:gateway  # an issuer without TLS is accepted only on loopback
    volumes:
      - ./customs:/etc/customs:ro
      - customs-secrets:/run/secrets:ro
    depends_on:
      gateway: {condition: service_healthy, restart: true}

volumes:
  data:
  keys:
  kafka:
  clickhouse:
  postgres:
  passwords:
  customs-secrets:
  kafka-secrets:
  clickhouse-users:
  postgres-secrets:
