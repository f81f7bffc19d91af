#!/usr/bin/env bash
# The image's first stage: builds all that the second needs into /opt/weightsync.
set -euo pipefail
cd "$(dirname "$0")/.."
home=/opt/weightsync

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
  ca-certificates g++ make pkg-config python3-dev python3-venv \
  libcli11-dev libcpp-httplib-dev libhwy-dev libspdlog-dev libssl-dev nlohmann-json3-dev

python3 -m venv $home/venv
$home/venv/bin/pip install --no-cache-dir ".[demo]"
cp -r examples docker/runtime.sh $home/

# The packages of the libraries that were linked. Their names differ from release to release.
objdump -p $home/venv/bin/weightsync $home/venv/lib/*/site-packages/weightsync/_native*.so |
  awk '$1 == "NEEDED" { print "*/" $2 }' | sort -u | xargs dpkg -S |
  grep -v '^diversion ' | cut -d: -f1 | sort -u >$home/packages.txt
