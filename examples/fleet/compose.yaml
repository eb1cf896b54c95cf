# PostgreSQL, three workers and the server, for examples/support.py. NOT RUN: see docs/deployment.md.
#
#   export POSTGRES_PASSWORD=... PLAINLOOP_TOKEN=... PLAINLOOP_MODEL=deepseek:deepseek-flash DEEPSEEK_API_KEY=...
#   docker compose -f examples/fleet/compose.yaml up --build

x-plainloop: &plainloop
  build:
    context: ../..
    dockerfile_inline: |
      FROM python:3.13-slim
      COPY pyproject.toml README.md LICENSE /build/
      COPY src /build/src
      RUN pip install --no-cache-dir "/build[postgres,web]" && useradd --create-home agent
      USER agent
      WORKDIR /home/agent
      COPY examples/support.py app.py
  environment:
    # The password goes apart from the URL, so that it needs no percent-encoding.
    PLAINLOOP_STORE: postgresql://plainloop@database/plainloop
    PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    PLAINLOOP_MODEL: ${PLAINLOOP_MODEL:?name a model}
    PLAINLOOP_TOKEN: ${PLAINLOOP_TOKEN:?choose a token for staff}
    DEEPSEEK_API_KEY: # or your provider's; it is passed on from your shell
  depends_on:
    database:
      condition: service_healthy
  restart: unless-stopped
  init: true

services:
  database:
    image: pgvector/pgvector:pg18
    environment:
      POSTGRES_USER: plainloop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes:
      - data:/var/lib/postgresql
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=plainloop]
      interval: 2s
      retries: 30
    restart: unless-stopped

  worker:
    <<: *plainloop
    command: [plainloop, worker, app.py]
    stop_grace_period: 70s # a write in progress is waited for, and a tool's timeout is 60 s
    deploy:
      replicas: 3

  server:
    <<: *plainloop
    command: [plainloop, serve, app.py, --host, 0.0.0.0, --port, "8765"]
    ports:
      - 127.0.0.1:8765:8765

volumes:
  data:
