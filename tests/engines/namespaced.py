"""Runs two_hosts.py, and checks what it reports."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

HERE = Path(__file__).parent


def findings(engine, versions):
    alone = ["unshare", "--net", "--mount-proc", "--pid", "--kill-child"]
    alone += ["--map-root-user"] if os.geteuid() else []
    paths = str(HERE.parent / "integration")
    done = subprocess.run(
        [
            *alone,
            sys.executable,
            HERE / "two_hosts.py",
            engine,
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
    replayed = types.SimpleNamespace(says=lambda: found["says"])
    versions.assert_computes(replayed, versions.trainer("full", "a"))
    return found


def assert_each_host_receives_only_its_slices(engine, versions):
    found = findings(engine, versions)
    ratios = [got / held for got, held in zip(found["received"], found["held"], strict=True)]
    print("Bytes into each host, relative to its worker's parameters:", ratios)
    assert found["transport"] == "tcp" and len(ratios) == 2
    assert all(1 <= ratio <= 1.05 for ratio in ratios)
