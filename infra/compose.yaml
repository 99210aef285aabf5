# The whole stack on one machine:
#   export BATCHMILL_API_KEY=$(openssl rand -hex 16)
#   docker compose -f infra/compose.yaml up --build --scale worker=2
# Redis, S3 and the server are published on loopback only, and the S3 keys are for local use.
name: batchmill

x-keys: &keys
  AWS_ACCESS_KEY_ID: batchmill
  AWS_SECRET_ACCESS_KEY: ${BATCHMILL_S3_SECRET:-local-secret}

x-settings: &settings
  <<: *keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  BATCHMILL_STORE: s3://batchmill/store
  BATCHMILL_REDIS: redis://redis:6379/0
  BATCHMILL_MODELS: ${BATCHMILL_MODELS:-*}
  BATCHMILL_WEBHOOK_URL: ${BATCHMILL_WEBHOOK_URL:-}
  BATCHMILL_WEBHOOK_SECRET: ${BATCHMILL_WEBHOOK_SECRET:-}
  BATCHMILL_WEBHOOK_FORMAT: ${BATCHMILL_WEBHOOK_FORMAT:-}
  BATCHMILL_WEBHOOK_EVENTS: ${BATCHMILL_WEBHOOK_EVENTS:-}
  BATCHMILL_PUBLIC_URL: ${BATCHMILL_PUBLIC_URL:-}
  BATCHMILL_KEEP: ${BATCHMILL_KEEP:-}
  BATCHMILL_CACHE_GB: ${BATCHMILL_CACHE_GB:-}
  HF_TOKEN: ${HF_TOKEN:-}

x-batchmill: &batchmill
  build: {context: .., dockerfile: infra/Dockerfile, target: cpu}
  environment: *settings
  init: true
  restart: unless-stopped
  depends_on:
    redis: {condition: service_healthy}
    bucket: {condition: service_completed_successfully}

services:
  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes"]
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    restart: unless-stopped
    healthcheck: {test: [CMD, redis-cli, ping], interval: 2s, retries: 30}

  s3:
    image: chrislusf/seaweedfs:4.18
    command: >-
      server -dir=/data -ip=s3 -ip.bind=0.0.0.0 -s3 -s3.port=8333 -s3.port.iceberg=0
      -master.telemetry=false -volume.max=0 -master.volumeSizeLimitMB=256 -master.port.grpc=19333
    environment: *keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    restart: unless-stopped

  bucket:
    <<: *batchmill
    entrypoint: [python, /make_bucket.py]
    command: [batchmill]
    volumes: ["./make_bucket.py:/make_bucket.py:ro"]
    restart: "no"
    depends_on: [s3]

  # The API and the dashboard. It stops at once unless BATCHMILL_API_KEY is set.
  server:
    <<: *batchmill
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *settings
      BATCHMILL_API_KEY: ${BATCHMILL_API_KEY:-}
      BATCHMILL_ALIASES: ${BATCHMILL_ALIASES:-}
    ports: ["127.0.0.1:8000:8000"]
    restart: on-failure:5
    stop_grace_period: 25s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
      start_period: 20s

  tick:
    <<: *batchmill
    command: [tick, --every, "10"]

  worker:
    <<: *batchmill
    command: [worker, --device, cpu, --metrics-port, "9400", --metrics-host, 0.0.0.0]
    volumes: ["models:/home/batchmill/.cache"]
    stop_grace_period: 15s

  # docker compose -f infra/compose.yaml --profile gpu up --scale worker=0
  # The host needs NVIDIA's container toolkit, and its driver in version 580 or later.
  gpu-worker:
    <<: *batchmill
    profiles: [gpu]
    build: {context: .., dockerfile: infra/Dockerfile, target: cuda}
    command:
      [worker, --device, cuda, --no-fallback, --metrics-port, "9400", --metrics-host, 0.0.0.0]
    shm_size: 2gb # Docker's 64 MB is too little for NCCL, which --tensor-parallel uses
    volumes: ["models:/home/batchmill/.cache"]
    stop_grace_period: 15s
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

volumes:
  redis:
  s3:
  models:
