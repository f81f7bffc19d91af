# A trainer beside vLLM's own image with our plugin, on one GPU. docs/docker.md says how to run it.
name: weightsync-vllm

x-token: &token
  WEIGHTSYNC_TOKEN: ${WEIGHTSYNC_TOKEN:?set it to a secret, such as openssl rand -hex 16 gives}

x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

x-service: &service
  image: weightsync:cuda
  pull_policy: never
  init: true
  volumes: [shared:/srv]

services:
  model:
    <<: *service
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BUILD_IMAGE: nvidia/cuda:13.0.0-devel-ubuntu24.04
        RUN_IMAGE: ubuntu:24.04
    command: python examples/compose/model.py /srv

  vllm:
    <<: [*service, *gpu]
    image: weightsync-vllm:local
    build: {context: .., dockerfile: docker/vllm.Dockerfile}
    shm_size: 2gb
    environment:
      <<: *token
      VLLM_PLUGINS: weightsync
    entrypoint: [vllm, serve]
    command: >-
      /srv/model --port 8000 --dtype bfloat16 --gpu-memory-utilization 0.3
      --weight-transfer-config '{"backend": "weightsync"}'
    depends_on:
      model: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, weightsync, status, "vllm:8000"]
      interval: 5s
      timeout: 60s
      start_period: 10m

  trainer:
    <<: [*service, *gpu]
    environment: *token
    command: >-
      torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 1
      examples/compose/trainer.py /srv vllm:8000 --device cuda
    depends_on:
      vllm: {condition: service_healthy}

volumes:
  shared:
