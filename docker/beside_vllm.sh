#!/usr/bin/env bash
# Installs weightsync for the python3 that has vLLM, and leaves that environment's torch as it is.
set -euo pipefail
cd "$(dirname "$0")/.."

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
  g++ make pkg-config libcli11-dev libcpp-httplib-dev libhwy-dev libspdlog-dev libssl-dev nlohmann-json3-dev
python3 -m pip install --no-cache-dir nanobind-backend
python3 -m pip install --no-cache-dir --no-deps .
rm -rf /var/lib/apt/lists/*
