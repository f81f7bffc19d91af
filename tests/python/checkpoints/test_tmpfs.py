"""Runs that share one base, in a folder on tmpfs."""

import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import transformers

import models
import outside
import weightsync
from reference import assert_same
from runs import Run, flip_a_bit
from weightsync import Checkpoints

BASE = Path("resume", "base-0.safetensors")


@pytest.fixture
def memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def file_under(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return Path(line.split(maxsplit=5)[-1])


def quantised(seed, **settings):
    model = models.llama(seed, hidden_size=64, intermediate_size=64)
    bits = transformers.BitsAndBytesConfig(
        **settings or {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}
    )
    options = {"state_dict": model.state_dict(), "quantization_config": bits, "device_map": "cpu"}
    return type(model).from_pretrained(None, config=model.config, **options).train()


@pytest.mark.parametrize("build", [models.llama, quantised])
def test_runs_hold_one_base_between_them_on_file_and_in_memory(memory, build):
    def start(name, seed):
        return Run(models.with_lora(build(seed), target_modules=[name]), seed)

    for name in ("q_proj", "up_proj"):
        run = start(name, 0)
        run.train(1)
        saved = run.save(Checkpoints(memory / name, export="none", share=memory / "q_proj"), 1)
    assert (saved / BASE).stat().st_nlink == 2
    losses = run.train(2)
    shutil.rmtree(memory / "q_proj")
    again = start("up_proj", 1)
    again.resume(memory / "up_proj", mapped=True)
    for parameter in again.model.parameters():
        assert (file_under(parameter) == saved / BASE) != parameter.requires_grad
    assert again.train(2) == losses
    again.model.get_input_embeddings().weight.data.zero_()
    assert outside.run("verify", saved).returncode == 0


def test_a_quantised_base_is_loaded_rightly_or_refused(memory):
    for name, settings in [
        ("8", {"load_in_8bit": True}),
        ("4", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}),
    ]:
        source, model = (models.with_lora(quantised(seed, **settings)) for seed in (0, 1))
        Run(source).save(memory / name, 1)
        weightsync.resume(memory / name, model, mapped=True)
        assert models.loss_of(model, 0) == models.loss_of(source, 0)
    with pytest.raises(weightsync.Mismatch, match=r"quantisation is .*fp4"):
        weightsync.resume(memory / "4", models.with_lora(quantised(0, load_in_4bit=True)))


def test_a_frozen_reference_is_opened_with_no_memory_of_its_own(publish_to, memory):
    model = models.oddities()
    saved = publish_to(model, checkpoints=memory).save(1).wait().checkpoint
    with torch.device("meta"):
        reference = models.Oddities().requires_grad_(False)
    with pytest.raises(weightsync.CheckpointError, match="scratch is on the meta device"):
        weightsync.resume(memory, reference, weights_only=True, mapped=True)
    for layer in reference.layers:
        layer.scratch = torch.zeros(2)
    with pytest.raises(weightsync.CheckpointError, match="meta device"):
        weightsync.resume(memory, reference, weights_only=True)
    weightsync.resume(memory, reference, weights_only=True, mapped=True)
    assert_same(reference, model)
    assert {file_under(p) for p in reference.parameters()} == {saved / "model.safetensors"}


def test_on_a_disk_each_checkpoint_has_its_own_base_unless_told_otherwise(memory, tmp_path):
    run = Run(models.with_lora(models.llama()))
    if weightsync._native.is_in_memory(bytes(tmp_path)):
        pytest.skip("the temporary folder is on tmpfs")
    for folder, share, links in [
        (memory, None, 2),
        (tmp_path / "a", None, 1),
        (tmp_path / "b", True, 2),
        (tmp_path / "c", memory, 1),  # on another file system
    ]:
        saved = [run.save(Checkpoints(folder, share=share), step) for step in (1, 2)]
        assert (saved[1] / BASE).stat().st_nlink == links
        assert outside.run("verify", saved[1]).returncode == 0


def test_a_base_that_is_damaged_or_has_changed_is_not_shared(publish_to, memory):
    model = models.with_lora(models.llama())
    publisher = publish_to(model, checkpoints=memory)
    flip_a_bit(publisher.save(1, state={}).wait().checkpoint / BASE)
    with pytest.raises(weightsync.CheckpointError, match="was to share is damaged"):
        publisher.save(2, state={}).wait()
    assert outside.run("verify", publisher.save(2, state={}).wait().checkpoint).returncode == 0
    model.get_input_embeddings().weight.data[0, 0] += 1
    publisher.save(3, state={}).wait()
    other = models.with_lora(models.llama(1))
    assert weightsync.resume(memory, other) == 3
    assert_same(other, model)


def test_the_example_has_three_runs_take_turns_on_one_base(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/turns/turns.py"), run_name="__main__")
    said = capsys.readouterr().out
    assert "3 runs share 1 base" in said
    assert [weightsync.peek(folder).step for folder in tmp_path.iterdir()] == [30] * 3
    for losses in (weightsync.peek(folder).state["losses"] for folder in tmp_path.iterdir()):
        assert len(losses) == 30 and losses == sorted(losses, reverse=True)
