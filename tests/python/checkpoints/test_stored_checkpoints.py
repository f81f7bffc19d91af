"""Checkpoints that release 0.1 wrote verify, load and resume. stored_runs.py made them."""

import shutil
import warnings

import peft
import pytest
import torch
import torch.distributed as dist

import outside
import ranks
import stored_runs
import weightsync
from reference import assert_same
from runs import names_in
from stored_runs import KINDS, folder_of, start

CASES = {}
case = ranks.adding_to(CASES)
STORED = [(kind, count) for kind in KINDS for count in (1, 2)]


def resumed(kind, count):
    run = start(kind, seed=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "weightsync: .* was saved by")
        assert run.resume(folder_of(kind, count)) == 2
    return run


def logits_of(model):
    return model(input_ids=torch.arange(9)[None]).logits.detach()


@pytest.mark.parametrize(("kind", "count"), STORED)
def test_it_verifies_and_its_export_loads_as_the_model_that_resumes(kind, count):
    saved = folder_of(kind, count) / "step-2"
    assert outside.run("verify", saved).returncode == 0
    if kind == "adapter":
        loaded = peft.PeftModel.from_pretrained(stored_runs.base(), saved)
    else:
        loaded = type(stored_runs.base()).from_pretrained(saved)
    found, expected = logits_of(loaded), logits_of(resumed(kind, count).model)
    if kind == "fp8":
        assert 0 < (found - expected).norm() < 0.05 * expected.norm()
    else:
        torch.testing.assert_close(found, expected)


@case(*((kind,) for kind in KINDS))
def on_as_many_ranks_it_goes_on_as_a_run_that_never_stopped(kind, folder):
    """Within rounding, as the processor that wrote it may have had other instructions."""
    unbroken = start(kind)
    losses = unbroken.train(5)
    run = resumed(kind, dist.get_world_size() if dist.is_initialized() else 1)
    assert run.train(3) == pytest.approx(losses[2:], rel=1e-4)
    assert run.state["seen"] == unbroken.state["seen"]


@case()
def all_ranks_resume_from_a_download(folder):
    count = dist.get_world_size() if dist.is_initialized() else 1
    run = start("full", seed=1)
    assert run.resume(weightsync.Checkpoints(folder, upload=folder_of("full", count))) == 2
    assert_same(run.local_tensors(), resumed("full", count).local_tensors())


@pytest.mark.parametrize("name", CASES)
def test_in_one_process(name, tmp_path):
    CASES[name](tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(name):
    ranks.assert_passes(__name__, 2, name)


def test_its_run_goes_on_in_its_folder(tmp_path):
    folder = shutil.copytree(folder_of("full", 1), tmp_path / "run")
    run = start("full", seed=1)
    run.resume(folder)
    run.train(1)
    run.save(weightsync.Checkpoints(folder, keep_last=1), 3)
    assert names_in(folder) == ["latest", "step-3"]
    assert_same(type(run.model).from_pretrained(folder / "latest"), run.model)
