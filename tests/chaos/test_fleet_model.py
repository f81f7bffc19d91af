"""Runs fleet_model.py in several processes, because a fleet spends most of its time waiting."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sequences import SEED

OPERATIONS = int(os.environ.get("MODEL_OPERATIONS", "300"))
PROCESSES = min(16, OPERATIONS // 100 + 1)


@pytest.mark.timeout(7200)
def test_no_sequence_serves_a_stale_version_or_splits_the_fleet(tmp_path):
    def start(number):
        own = {"MODEL_OPERATIONS": -(-OPERATIONS // PROCESSES), "CHAOS_SEED": SEED * 100 + number}
        with (tmp_path / str(number)).open("w") as log:
            return subprocess.Popen(
                [sys.executable, Path(__file__).with_name("fleet_model.py"), f"127.78.{number}.1"],
                env=os.environ | {name: str(value) for name, value in own.items()},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    processes = [start(number) for number in range(PROCESSES)]
    try:
        done = 0
        for number, process in enumerate(processes):
            status, printed = process.wait(), (tmp_path / str(number)).read_text()
            assert status == 0, printed
            done += int(printed.rpartition("Fleet: ")[2].split()[0])
    finally:
        for process in processes:  # with its relay, which would keep its address
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    print(f"Fleet: {done} operations with no violation")
    assert done >= OPERATIONS
