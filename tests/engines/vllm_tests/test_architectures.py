"""After a sync, each worker's parameters equal those that vLLM's own loader gives it."""

import collections
import contextlib
import json
import subprocess
from pathlib import Path

import pytest

from servers import VLLM_PYTHON, environment, has_plain_operators

HERE = Path(__file__).parent


def test_every_architecture_that_both_build_small(tmp_path):
    if not has_plain_operators():
        pytest.skip("it builds vLLM's models on a CPU")
    settings = environment(HERE.parents[1] / "models", VLLM_LOGGING_LEVEL="ERROR")
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            command = [VLLM_PYTHON, HERE / "sweep_rank.py", rank, tmp_path]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=settings)))
            stack.callback(ranks[-1].kill)
        assert [each.wait(1700) for each in ranks] == [0, 0]
    outcomes = json.loads((tmp_path / "outcomes.json").read_text())
    counts = collections.Counter(each.partition(":")[0] for each in outcomes.values())
    print(counts)
    assert "VLLM_RELOAD_MODE=layerwise" in outcomes.pop("mixtral+padded")
    faults = "wrong", "refused", "does not start"
    assert not {kind: told for kind, told in outcomes.items() if told.startswith(faults)}
    assert counts["right"] >= 75
