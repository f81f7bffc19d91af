"""Both run to their end, on tiny models. No time is judged here."""

import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import outside

BENCH = Path(__file__).parents[3] / "bench"


def test_the_demo_teaches_the_engine_its_answer(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = outside.run("demo", "--tiny")
    assert done.returncode == 0, done.stderr
    taught = re.search("to answer: (.*)", done.stdout).group(1)
    answers = re.findall("answer from .*?: (.*)", done.stdout)
    assert answers[0] != answers[-1] == taught
    assert done.stdout.endswith("\nequal\n")
    assert len(list(tmp_path.glob("*/step-*/model.safetensors"))) == 1


@pytest.mark.slow
def test_the_benchmark_s_loop_and_both_transports_bring_the_same_weights():
    done = outside.run("bench", "--tiny", "--rounds=1", timeout=550)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"^\| FSDP.* ms \|$", done.stdout, re.MULTILINE)) == 4


def rows_of(part):
    """The cells of the table that a part of `./run bench` prints, by their first."""
    command = [sys.executable, BENCH / "main.py", "--tiny", "--rounds=1", f"--only={part}"]
    lines = subprocess.check_output(command, text=True, timeout=550).splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if " ms |" in line]
    return {first: rest for first, *rest in rows}


@pytest.mark.slow
def test_the_benchmark_sees_each_slice_cross_the_loopback_interface_once():
    # Whole tensors for each of the four workers would give over 3. Headers and control calls weigh
    # more beside the tiny model than beside a real one.
    assert 1 <= float(rows_of("slices")["tcp"][-1]) < 1.5


@pytest.mark.slow
def test_the_benchmark_of_a_fleet_finds_that_its_engines_share_one_copy():
    copies = {way: cells[3] for way, cells in rows_of("fleet").items()}
    assert copies == {"shm": "1", "tcp, to a relay": "1"}


@pytest.mark.slow
def test_one_command_judges_the_targets_and_draws_the_times_that_it_prints(tmp_path):
    script, chart = BENCH / "targets.py", tmp_path / "chart.svg"
    command = [sys.executable, script, "--tiny", "--rounds=1", "--chart", chart]
    printed = subprocess.check_output(command, text=True, timeout=550)
    assert len(re.findall(r"^\|.* ms \|", printed, re.MULTILINE)) == 7 + 3 + 12
    assert len(re.findall(r"\| (yes|\*\*no\*\*) \|$", printed, re.MULTILINE)) == 14
    _, *texts = (each.text for each in ElementTree.parse(chart).iterfind("{*}text"))
    assert len(texts) == 2 * 5
    for label, drawn in zip(texts[::2], texts[1::2], strict=True):
        time = re.search(rf"\| {label} \| ([\d.]+) ms", printed).group(1)
        assert float(drawn.removesuffix(" ms")) == pytest.approx(float(time), abs=0.6)
