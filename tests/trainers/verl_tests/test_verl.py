"""verl's real workers and manager on Ray, with LoRA under FSDP2. The servers are stand-ins."""

import json
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest
import torch
import transformers

from weightsync._commands.demo.tiny import save_tiny_model

HERE = Path(__file__).parent
TOKENS = torch.tensor([[5, 9, 2, 40, 7]])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    model, results = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("results")
    save_tiny_model(model)
    alone = ["unshare", "--net", "--mount-proc", "--pid", "--kill-child"]
    alone += ["--map-root-user"] if os.geteuid() else []
    with tempfile.TemporaryDirectory() as home:  # a socket's path must be short
        settings = {
            "PYTHONPATH": str(HERE / "startup"),
            "VERL_USE_EXTERNAL_MODULES": "verl_on_cpu",
            "VERL_PLATFORM": "cpu",
            "VERL_ENGINE_DEVICE": "cuda",  # which selects the FSDP engine
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "RAY_TMPDIR": home,
            "HOME": home,
            "RESULTS": str(results),
        }
        driver = [sys.executable, HERE / "driver.py", model, results]
        done = subprocess.run(
            [*alone, "sh", "-c", 'ip link set lo up && "$@"', "sh", *driver],
            env=os.environ | settings,
            capture_output=True,
            text=True,
            timeout=500,
        )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    found = json.loads((results / "found.json").read_text())
    found["said"] = done.stdout + done.stderr
    return types.SimpleNamespace(model=model, results=results, **found)


def assert_computes(model, run, step):
    with torch.no_grad():
        found = model(TOKENS).logits
    torch.testing.assert_close(found, torch.tensor(run.logits[str(step)]), rtol=1e-4, atol=1e-4)
    other = torch.tensor(run.logits["2" if step == 1 else "1"])
    assert not torch.allclose(found, other, atol=1e-2)


def served(run, worker, step):
    tensors, calls = torch.load(run.results / f"{worker}-{step}.pt")
    config = transformers.AutoConfig.from_pretrained(run.model)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    left = model.load_state_dict(tensors, strict=False)
    assert not left.unexpected_keys and set(left.missing_keys) <= {"lm_head.weight"}
    return model, calls


@pytest.mark.parametrize(("replica", "step"), [(1, 1), (1, 2), (2, 2), (1, 3), (2, 3)])
def test_a_separate_engine_computes_what_the_trainer_does(run, replica, step):
    assert_computes(served(run, f"{replica}-0", step)[0], run, step)


def test_the_engines_are_stopped_and_resumed_as_verl_does_it(run):
    order = ["abort_all_requests", "release_kv_cache", "resume_kv_cache", "resume_generation"]
    assert run.calls == order * 3
    assert sorted(run.metrics) == ["weightsync/pause_s", "weightsync/transfer_s"]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_colocated_engine_is_woken_and_gets_the_merged_weights(run, rank):
    model, calls = served(run, f"0-{rank}", 4)
    assert calls == ["weights", "kv_cache", "weights"]  # the driver syncs step 4 twice
    assert_computes(model, run, 4)


@pytest.mark.parametrize("step", [1, 3, 4])
def test_a_checkpoint_computes_what_the_trainer_does(run, step):
    folder = run.results / "ckpt" / f"step-{step}"
    assert_computes(transformers.AutoModelForCausalLM.from_pretrained(folder), run, step)


def test_a_checkpoint_has_verls_tokenizer(run):
    assert transformers.AutoTokenizer.from_pretrained(run.results / "ckpt/step-1")("a").input_ids
    assert (run.results / "ckpt/step-1/tokenizer_config.json").exists()


def test_the_log_names_the_transport(run):
    assert "the weights reach http://" in run.said


def test_a_failed_transfer_is_tried_again_and_saved_once(run):
    assert "the sync is tried once more: the connection was reset" in run.said
    assert len(list(run.results.glob("ckpt/step-3*"))) == 1


def test_a_colocated_engine_gets_nothing_of_a_model_with_nan(run):
    assert "model.norm.weight holds NaN" in run.refusal
    assert not list(run.results.glob("*-5.pt"))


def test_nan_in_a_frozen_weight_is_found_at_a_step_that_saves_only_trained_ones(run):
    assert "model.norm.weight holds NaN" in run.refusals["trainable"]
    assert (run.results / "trainable/step-9").exists()


def test_a_colocated_step_that_does_not_save_checks_the_values_once(run):
    assert run.checks == 1
    assert "model.norm.weight holds NaN" in run.refusals["unsaved"]
    assert not list(run.results.glob("rarely/step-*"))


def test_each_step_is_published_once_unless_its_transfer_fails(run):
    assert run.published == [1, 2, 3, 3, 4]


@pytest.mark.parametrize("option", ["skip", "require"])
def test_an_option_that_would_leave_an_engine_with_other_weights_is_refused(run, option):
    assert f"Leave out the option `{option}`" in run.refusals[option]


def test_a_job_that_restarts_at_an_earlier_step_continues_the_folders_run(run):
    saved = [json.loads(each.read_text()) for each in run.results.glob("ckpt/*/weightsync.json")]
    assert len({each["run"] for each in saved}) == 1
    assert max((each["restarts"], each["step"]) for each in saved) == (1, 2)


def test_a_sync_leaves_the_trainer_as_it_was(run):
    assert run.after == run.logits
