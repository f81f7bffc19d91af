"""Both run to their end, on tiny models. No time is judged here."""

import re

import pytest

import outside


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
    done = outside.run("bench", "--tiny", "--rounds=1", "--only=sync", timeout=550)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"^\| FSDP.* ms \|$", done.stdout, re.MULTILINE)) == 4


@pytest.mark.slow
def test_the_benchmark_sees_the_slices_cross_the_loopback_interface():
    done = outside.run("bench", "--tiny", "--rounds=1", "--only=slices", timeout=550)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"^\| tcp .* ([\d.]+) \|$", done.stdout, re.MULTILINE).group(1)) >= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "rows"), [("delta", 12), ("peers", 6), ("scaling", 3), ("fleet", 2)]
)
def test_a_part_of_the_benchmark_fills_its_tables(part, rows):
    done = outside.run("bench", "--tiny", "--rounds=1", f"--only={part}", timeout=550)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"^\|.* ms \|", done.stdout, re.MULTILINE)) == rows
