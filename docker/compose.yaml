# A trainer, two engines, and a client that checks their answers. Engine A is tensor parallel, with
# a container for each of its two workers. docs/docker.md says how to run the project.
name: weightsync

x-service: &service
  image: weightsync:local
  pull_policy: never
  init: true
  volumes: [shared:/srv]
  environment:
    WEIGHTSYNC_TOKEN: ${WEIGHTSYNC_TOKEN:?set it to a secret, such as openssl rand -hex 16 gives}
    OMP_NUM_THREADS: "1"

x-engine: &engine
  <<: *service
  restart: unless-stopped
  depends_on:
    model: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, weightsync, status, "localhost:8001"]
    interval: 2s
    timeout: 10s
    start_period: 5m

services:
  model:
    <<: *service
    build: {context: .., dockerfile: docker/Dockerfile}
    command: python examples/compose/model.py /srv

  engine-a0:
    <<: *engine
    command: >-
      torchrun --nnodes 2 --node-rank 0 --master-addr engine-a0
      examples/compose/parallel_engine.py /srv/model

  engine-a1:
    <<: *engine
    command: >-
      torchrun --nnodes 2 --node-rank 1 --master-addr engine-a0
      examples/compose/parallel_engine.py /srv/model
    healthcheck: {disable: true}  # engine-a0 answers for both workers

  engine-b:
    <<: *engine
    command: weightsync serve /srv/model --host 0.0.0.0 --port 8001 --data-port 8002

  trainer:
    <<: *service
    command: >-
      torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2
      examples/compose/trainer.py /srv engine-a0:8001 engine-b:8001 --outages ${OUTAGES:-0}
    depends_on: &engines
      engine-a0: {condition: service_healthy}
      engine-b: {condition: service_healthy}

  client:
    <<: *service
    command: >-
      python examples/compose/client.py /srv
      --engine engine-a0:8001 engine-a0:8000 --engine engine-b:8001 engine-b:8001
    depends_on: *engines

volumes:
  shared:
