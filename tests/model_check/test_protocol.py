"""Spin searches every state of the models beside this file. Their comments name the code."""

import re
import subprocess
from pathlib import Path

import pytest

MODELS = Path(__file__).parent
GUARDS = {
    ("commit", "FENCING"): "version>",
    ("commit", "STAGING_EVERYWHERE"): "staged_on",
    ("commit", "ATTEMPT_NUMBERS"): "serves==",
    ("commit", "INVALIDATION"): "serves==",
    ("rollback", "HOLDING"): "serves[0]==serves[1]",
    ("rollback", "MEMORY_OF_ROLLBACKS"): "has_returned",
    ("rollback", "ACKNOWLEDGEMENT"): "has_returned",
    ("fan_out", "FALLING_BACK"): "state[r]",
    ("fan_out", "STARTING_AGAIN"): "state[r]",
    ("fan_out", "NEW_STAGING"): "count==",
    ("fan_out", "VERIFYING"): "holds_wrong",
}


def search(folder, model, *flags):
    def run(*command):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=1200)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("spin", "-a", *flags, MODELS / f"{model}.pml")
    run("cc", "-O1", "-w", "-DSAFETY", "-DMEMLIM=8192", "-o", "pan", "pan.c")
    return run("./pan", "-m100000", "-w26")


@pytest.mark.parametrize("model", ["commit", "rollback", "fan_out"])
def test_no_state_breaks_a_promise(tmp_path, model):
    report = search(tmp_path, model)
    print(model, re.search(r"\d\S* states, stored", report)[0])
    assert "errors: 0" in report, report
    assert not re.search("too small|not completed|out of memory", report), report
    assert re.findall(r"\((\d+) of \d+ states\)", report), report
    # A swap that no run reaches would pass every check.
    unreached = report.partition("unreached in")[2]
    assert not re.search(r"committed = |has_returned = |serves\[e\] = |state\[r\] = ", unreached), (
        unreached
    )


@pytest.mark.parametrize(("model", "guard"), GUARDS)
def test_without_a_guard_spin_finds_the_violation(tmp_path, model, guard):
    report = search(tmp_path, model, f"-DWITHOUT_{guard}")
    violated = re.search(r"assertion violated (.*)", report)
    assert violated and GUARDS[model, guard] in violated[1], report
