"""Counts what a steady version costs a rank, in bench/simulation.cc. Nothing here is timed."""

import os
import subprocess
from pathlib import Path

PROGRAM = Path(__file__).parents[3] / "build/tests/weightsync_scale_bench"


def test_a_ranks_messages_descriptors_and_threads_do_not_grow_with_the_ranks():
    # A rank has more workers than threads, and at 48 ranks a worker has more ranks than threads.
    result = subprocess.run(
        [PROGRAM, "32", "8", "48"],
        capture_output=True,
        text=True,
        timeout=500,
        env=os.environ | {"WEIGHTSYNC_LOG": "warning"},
    )
    assert result.returncode == 0, result.stderr
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if "| " in line]
    few, many = (dict(zip(rows[0], row, strict=True)) for row in rows[1:])
    assert 0 < int(many["control bytes"]) < 1.2 * int(few["control bytes"])
    assert 0 < int(many["rounds"]) == int(few["rounds"])
    assert 32 < int(many["descriptors"]) <= int(few["descriptors"])
    # How many threads are busy at once depends on timing, but never on the ranks.
    assert int(many["threads"]) < 40 + os.cpu_count()
