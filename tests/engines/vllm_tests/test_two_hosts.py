"""One real vLLM whose two workers are in two network namespaces."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from servers import IS_OWN_VLLM

HERE = Path(__file__).parent


@pytest.mark.skipif(not IS_OWN_VLLM, reason="two workers would need two GPUs")
def test_each_host_receives_only_its_workers_slices(versions):
    alone = ["unshare", "--net", "--mount-proc", "--pid", "--kill-child"]
    alone += ["--map-root-user"] if os.geteuid() else []
    paths = f"{HERE.parent}:{HERE.parents[1] / 'integration'}"
    done = subprocess.run(
        [
            *alone,
            sys.executable,
            HERE / "two_hosts.py",
            versions.start,
            versions.folder("full", "a"),
        ],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    ratios = [got / held for got, held in zip(found["received"], found["held"], strict=True)]
    print("Bytes into each host, relative to its worker's parameters:", ratios)
    assert found["transport"] == "tcp" and len(ratios) == 2
    assert all(1 <= ratio <= 1.05 for ratio in ratios)
    engine = types.SimpleNamespace(says=lambda: found["says"])
    versions.assert_computes(engine, versions.trainer("full", "a"))
