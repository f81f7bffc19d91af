# Goes on top of compose.yaml, and puts engine-b and a trainer of one rank on the first GPU.
# Engine A stays on the CPU, because two NCCL ranks cannot share a GPU.
x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  model:
    build:
      args:
        BUILD_IMAGE: nvidia/cuda:13.0.0-devel-ubuntu24.04
        RUN_IMAGE: ubuntu:24.04

  engine-b:
    <<: *gpu
    command: weightsync serve /srv/model --host 0.0.0.0 --port 8001 --data-port 8002 --device cuda

  trainer:
    <<: *gpu
    command: >-
      torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 1
      examples/compose/trainer.py /srv engine-a0:8001 engine-b:8001 --outages ${OUTAGES:-0} --device cuda
