# MLflow on PostgreSQL, a Ray head and workers, on one machine. In this folder:
#
#   (umask 077; printf 'POSTGRES_PASSWORD=%s\nRAY_AUTH_TOKEN=%s\n' $(openssl rand -hex 32) $(openssl rand -hex 32) > .env)
#   docker compose up --build --wait --scale worker=2
#   docker compose exec head orchestrate sweep demo --address auto
#   docker compose cp head:/results/runs/demo .
#
# docs/clusters.md lists the other settings that .env takes.
name: orchestrate

x-ours: &ours
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      TORCH: ${TORCH:-cuda}
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-token: &token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?put a random token in docker/.env, as the top of compose.yaml shows}

x-worker: &worker
  <<: *ours
  command: ray start --block --address head:6379 --object-store-memory 2000000000
  environment: *token
  shm_size: 3gb  # Holds the object store. Docker's default is 64 MB.
  volumes: ["cache:/cache"]
  depends_on:
    head: {condition: service_healthy}
  healthcheck:
    # Ray writes it once the node has joined, and a sweep needs a worker to size its trials by.
    test: [CMD, test, -s, /tmp/ray/ray_current_cluster]
    interval: 5s
    start_period: 120s

services:
  postgres:
    image: postgres:17-bookworm
    restart: unless-stopped
    user: postgres
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_DB: mlflow
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:?put a password in docker/.env, as the top of compose.yaml shows}
    shm_size: 256mb
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [database]
    healthcheck:
      # Over TCP, because the temporary server that sets up a new database answers on the socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, mlflow]
      interval: 5s
      start_period: 60s

  mlflow:
    <<: *ours
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --workers 2
      --backend-store-uri postgresql+psycopg://mlflow@postgres:5432/mlflow
      --artifacts-destination /artifacts
      --allowed-hosts mlflow:5000,localhost:*,127.0.0.1:*
    environment:
      PGPASSWORD: *password  # Outside the URI it needs no escaping, and no process title shows it.
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_ENABLE_AI_GATEWAY: "false"
      MLFLOW_MODEL_CATALOG_URI: ""  # Or it is fetched from the internet.
    ports: ["127.0.0.1:${MLFLOW_PORT:-5000}:5000"]
    volumes: ["artifacts:/artifacts"]
    networks: [default, database]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, --quiet, --no-proxy, --output-document=-, "http://127.0.0.1:5000/health"]
      interval: 5s
      start_period: 120s

  # Sweeps run here, and trials on the workers.
  head:
    <<: *ours
    command: >-
      ray start --block --head --port 6379 --num-cpus 0 --num-gpus 0
      --dashboard-host 0.0.0.0 --object-store-memory 2000000000
    environment:
      <<: *token
      MLFLOW_TRACKING_URI: http://mlflow:5000
    shm_size: 3gb
    ports: ["127.0.0.1:${RAY_DASHBOARD_PORT:-8265}:8265"]
    volumes:
      - results:/results
      - cache:/cache
      - type: bind
        source: ${DATA_DIR:-../searchspaces}
        target: /data
        read_only: true
    depends_on:
      mlflow: {condition: service_healthy}
    healthcheck:
      test: [CMD, ray, health-check, --address, "head:6379"]
      interval: 15s
      timeout: 30s
      start_period: 120s

  worker:
    <<: *worker
    # Ray reads these limits. Without them each copy would offer the whole machine.
    cpus: ${WORKER_CPUS:-2}
    mem_limit: ${WORKER_MEMORY:-8g}

  # One is enough, since it takes every GPU: docker compose --profile gpu up --build --wait --scale worker=0
  gpu-worker:
    <<: *worker
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

networks:
  database: {internal: true}

volumes:
  database:
  artifacts:
  results:
  cache:
