"""TRL's real trainers, with a real vLLM in each of its modes."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest

from servers import PLUGIN, VLLM_PYTHON, environment, free_port, serving


@pytest.mark.parametrize("mode", ["plugin", "stock", "colocate"])
def test_rollouts_come_from_the_policy_of_each_step(mode, versions, tmp_path):
    script = Path(__file__).with_name("grpo.py")
    command = [VLLM_PYTHON, script, versions.start, tmp_path]
    with contextlib.ExitStack() as stack:
        if mode != "colocate":
            flags = ["--logprobs-mode=processed_logprobs", "--enable-scale-out"]
            # With LoRA serving, TRL would prepare to send the adapter by itself.
            flags += PLUGIN if mode == "plugin" else ["--enable-lora", "--max-lora-rank=1"]
            vllm = stack.enter_context(serving(versions.start, *flags))
            command.append(vllm.url)
        settings = environment(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=900)
        assert "RESULT" in done.stdout, done.stdout[-4000:] + done.stderr[-8000:]
        if mode != "colocate":
            assert vllm.ask("/weight_info") == {"weight_version": "2"}
    result = json.loads(done.stdout.partition("RESULT")[2].splitlines()[0])
    print(result)
    assert sorted(each.name for each in tmp_path.glob("ours/step-*")) == ["step-2", "step-3"]
    assert len(result["gaps"]) == 3
    assert max(result["gaps"]) < result["moved"] / 4
    assert "rms_norm_eps is 0.5 in the trainer but 1e-06 in the engine" in result["refusal"]


@pytest.fixture(scope="module")
def server(versions):
    flags = "--logprobs-mode=processed_logprobs", "--enable-scale-out", *PLUGIN
    with serving(versions.start, *flags) as vllm:
        yield vllm


@pytest.mark.parametrize(
    ("kind", "sharding"), [("AsyncGRPO", "none"), ("RLOO", "zero3"), ("GRPO", "fsdp2")]
)
def test_the_server_computes_what_the_trainer_does(kind, sharding, server, versions, tmp_path):
    command = [VLLM_PYTHON]
    if sharding != "none":
        command += ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
        command += ["--local-addr=127.0.0.1"]
    command += [Path(__file__).with_name("other_trainers.py"), kind, sharding]
    command += [versions.start, tmp_path, server.url]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=400)
    assert "RESULT" in done.stdout, done.stdout[-2000:] + done.stderr[-8000:]
    result = json.loads(done.stdout.partition("RESULT")[2].splitlines()[0])
    assert len(result["gaps"]) == (4 if kind == "AsyncGRPO" else 3)
    assert result["versions"] == (4 if kind == "AsyncGRPO" else None)
    assert max(result["gaps"]) < 1e-3 < result["moved"] / 10
    assert (tmp_path / "ours/step-3/model.safetensors").exists()
