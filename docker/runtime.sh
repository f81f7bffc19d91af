#!/usr/bin/env bash
# The image's second stage: what /opt/weightsync needs to run, and its user.
set -euo pipefail

apt-get update -qq
DEBIAN_FRONTEND=noninteractive xargs -a /opt/weightsync/packages.txt \
  apt-get install -y -qq --no-install-recommends ca-certificates python3
rm -rf /var/lib/apt/lists/*

useradd --uid 10001 --create-home weightsync
chown weightsync /srv  # a volume that is mounted here takes this owner
