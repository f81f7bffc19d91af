"""examples/grpo on a tiny model, which cannot learn the task. `./run grpo` has a real one."""

import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from weightsync._commands.demo.tiny import save_tiny_model


@pytest.mark.slow
def test_the_run_goes_on_after_the_kill_and_stays_on_policy(tmp_path):
    save_tiny_model(tmp_path / "model")
    command = [sys.executable, Path(__file__).parents[3] / "examples/grpo/run.py", "--steps=12"]
    command += ["--save-every=3", "--model", tmp_path / "model", "--curve", tmp_path / "curve.svg"]
    printed = subprocess.check_output(command, text=True, timeout=500)
    before, after = (
        [int(step) for step in re.findall(r"^step +(\d+)", part, re.MULTILINE)]
        for part in printed.split("have been killed")
    )
    assert before == [*range(1, 9)]
    assert after in ([*range(first, 13)] for first in (4, 7, 10))  # saves end in the background
    assert "\nequal\n" in printed
    assert float(re.search(r"differed by (\S+)", printed).group(1)) < 1e-4
    line = ElementTree.parse(tmp_path / "curve.svg").find("{*}polyline")
    assert len(line.get("points").split()) == len({*before, *after})
