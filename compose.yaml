# docker compose up --detach --wait --scale worker=4
# docker compose exec api tmdiag key
name: tmdiag

x-common: &common
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "5"}

x-cluster: &cluster
  TMDIAG_SCHEDULER: tls://scheduler:8786
  TMDIAG_CLUSTER_KEY_FILE: /cluster/key.pem

x-after-scheduler: &after-scheduler
  scheduler: {condition: service_healthy}

services:
  api:
    <<: *common
    command: [tmdiag, serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *cluster
      # These are passed on from your shell, or from a .env file. Add any other setting here.
      TMDIAG_API_KEY: ${TMDIAG_API_KEY:-}
      TMDIAG_ALLOWED_HOSTS: ${TMDIAG_ALLOWED_HOSTS:-}
      TMDIAG_RETENTION_DAYS: ${TMDIAG_RETENTION_DAYS:-}
    ports: ["127.0.0.1:${TMDIAG_PORT:-8000}:8000"]
    volumes: [data:/data, cluster:/cluster:ro]
    depends_on: *after-scheduler
    healthcheck:
      test: [CMD, tmdiag, ready, --port, "8000"]
      interval: 10s
      start_period: 120s

  scheduler:
    <<: *common
    command: [tmdiag, scheduler, --host, scheduler, --port, "8786"]
    environment: *cluster
    volumes: [cluster:/cluster]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('scheduler', 8786), 2)"]
      interval: 3s
      start_period: 60s

  worker:
    <<: *common
    command: [tmdiag, worker, --ready-file, /tmp/ready]
    environment: *cluster
    volumes: [cluster:/cluster:ro]
    depends_on: *after-scheduler
    deploy: {replicas: 2}
    healthcheck:
      # A file that is 5 seconds old was left by processes that were killed or are frozen.
      test: [CMD, python, -c, "import os, sys, time; sys.exit(time.time() - os.path.getmtime('/tmp/ready') > 5)"]
      interval: 3s
      start_period: 120s

volumes:
  data:
  cluster:
