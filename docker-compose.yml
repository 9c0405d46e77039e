# Loopwatch with a ClickHouse server. `make up` writes the secrets to .env and starts both.
name: loopwatch

x-logging: &logging
  driver: local # rotates at 100 MB; Docker's default driver never does

services:
  clickhouse:
    image: clickhouse/clickhouse-server:26.3.33.24
    restart: unless-stopped
    logging: *logging
    environment:
      CLICKHOUSE_DB: loopwatch
      CLICKHOUSE_USER: loopwatch
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?run make up, which generates the secrets}
    volumes:
      - clickhouse:/var/lib/clickhouse
      - ./docker/clickhouse.xml:/etc/clickhouse-server/config.d/loopwatch.xml:ro
    networks: [database]
    ulimits:
      nofile: 262144
    healthcheck:
      # By its name, since the image first runs a server on loopback alone to create the database.
      test: [CMD, wget, --quiet, --spider, "http://clickhouse:8123/ping"]
      interval: 5s
      timeout: 3s
      retries: 30

  loopwatch:
    build: .
    restart: unless-stopped
    logging: *logging
    init: true
    depends_on:
      clickhouse:
        condition: service_healthy
    env_file:
      - path: .env
        required: false
    environment:
      LOOPWATCH_CONFIG: /settings/loopwatch.yaml
      LOOPWATCH_CLICKHOUSE_URL: http://loopwatch:${CLICKHOUSE_PASSWORD}@clickhouse:8123/loopwatch
      LOOPWATCH_INGEST_TOKEN: ${LOOPWATCH_INGEST_TOKEN:?run make up, which generates the secrets}
      LOOPWATCH_ADMIN_TOKEN: ${LOOPWATCH_ADMIN_TOKEN:?run make up, which generates the secrets}
    ports:
      - ${PUBLISH_ON:-127.0.0.1}:4318:4318
      - ${PUBLISH_ON:-127.0.0.1}:4317:4317
    volumes:
      # The folder, since a mount of the file would keep the old one when an editor saves by renaming.
      - .:/settings:ro
    networks: [default, database]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    stop_grace_period: 60s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:4318/healthz', timeout=4)"]
      interval: 10s
      timeout: 5s
      start_period: 30s

networks:
  database:
    internal: true

volumes:
  clickhouse:
