"""What `save=True` leaves on disk."""

import json
import resource
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers

import models
import outside
import weightsync
from reference import assert_same, digest, fold, frozen, weights_of
from weightsync._commands.demo.tiny import save_tiny_model
from weightsync._tensors import DTYPES

HALF = torch.bfloat16


def load(folder):
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype="auto", output_loading_info=True
    )
    assert not any(notes.values())
    return model


def test_transformers_loads_it_without_weightsync(receive, publish_to, tmp_path):
    save_tiny_model(tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    model, engine = models.with_lora(load(tmp_path / "base")), load(tmp_path / "base").to(HALF)
    checkpoints = weightsync.Checkpoints(tmp_path / "run 1" / "ünï'$x", tokenizer=tokenizer)
    publisher = publish_to(model, receive(engine), checkpoints=checkpoints)
    saved = publisher.publish(7, save=True).wait().checkpoint
    assert saved == checkpoints.folder / "step-7"
    assert [path.name for path in checkpoints.folder.iterdir()] == ["step-7"]
    script = """if True:
        import sys
        sys.modules["weightsync"] = sys.modules["peft"] = None
        import torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="auto")
        torch.save(model.state_dict(), sys.argv[2])
        print(transformers.AutoTokenizer.from_pretrained(sys.argv[1]).encode("hello"))
    """
    said = subprocess.check_output([sys.executable, "-c", script, saved, tmp_path / "out.pt"])
    assert json.loads(said) == tokenizer.encode("hello")
    assert_same(torch.load(tmp_path / "out.pt"), weights_of(model, HALF))


@pytest.mark.parametrize("build", [models.llama, models.gpt2])
def test_it_has_the_tensors_that_save_pretrained_writes(publish_to, tmp_path, build):
    model = build()
    model.save_pretrained(tmp_path / "theirs")
    ours = publish_to(model, checkpoints=tmp_path).save(1).wait().checkpoint
    files = (folder / "model.safetensors" for folder in (ours, tmp_path / "theirs"))
    assert_same(*map(safetensors.torch.load_file, files))
    assert_same(load(ours), model)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_a_head_that_has_left_its_embeddings_is_saved_untied(publish_to, tmp_path):
    model = models.with_lora(models.llama(), target_modules=["lm_head"])
    loaded = load(publish_to(model, checkpoints=tmp_path).save(1).wait().checkpoint)
    torch.testing.assert_close(models.loss_of(loaded, 0), models.loss_of(model, 0))


def test_it_may_have_a_dtype_of_its_own_and_save_touches_no_engine(receive, publish_to, tmp_path):
    model, engine = models.llama(), models.llama(1).to(HALF)
    receiver = receive(engine)
    checkpoints = weightsync.Checkpoints(tmp_path, dtype=torch.float32)
    publisher = publish_to(model, receiver, checkpoints=checkpoints)
    assert publisher.publish(1).wait().checkpoint is None
    assert_same(load(publisher.publish(2, save=True).wait().checkpoint), model)
    served = weights_of(model, HALF)
    models.perturb(model)
    assert_same(load(publisher.save(3).wait("saved").checkpoint), model)
    assert_same(engine, served)
    assert receiver.version == 2


def test_saves_that_lag_each_hold_their_own_step(receive, publish_to, tmp_path, transport):
    model = {"w": torch.zeros(4_000_000)}
    receiver = receive({"w": torch.zeros(4_000_000)}, swap="flip")
    publisher = publish_to(model, receiver, checkpoints=tmp_path, transport=transport)
    for step in range(8):
        model["w"].fill_(step)
        publisher.publish(step, save=True)
    publisher.close()
    for step in range(8):
        saved = safetensors.torch.load_file(tmp_path / f"step-{step}" / "model.safetensors")
        assert (saved["w"] == step).all()


def test_the_record_has_the_documented_digests(publish_to, tmp_path):
    model = {name: (torch.rand(3, 700) * 99).to(dtype) for name, dtype in DTYPES.items()}
    model |= {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 2)}
    report = publish_to(model, checkpoints=tmp_path).save(4).wait()
    assert_same(safetensors.torch.load_file(report.checkpoint / "model.safetensors"), model)
    record = json.loads((report.checkpoint / "weightsync.json").read_text())
    expected = {name: digest(tensor) for name, tensor in model.items()}
    assert {entry["names"][0]: entry["digest"] for entry in record["tensors"]} == expected
    assert record["digest"] == fold(*(text for pair in sorted(expected.items()) for text in pair))
    assert (record["format"], record["step"], record["version_id"]) == (1, 4, report.version_id)


def test_a_step_is_saved_again_only_with_the_same_content(publish_to, tmp_path):
    model = models.llama()
    publisher = publish_to(model, checkpoints=tmp_path)
    first = frozen(model)
    assert publisher.save(1).wait().checkpoint == publisher.save(1).wait().checkpoint
    models.perturb(model)
    with pytest.raises(weightsync.CheckpointError, match=r"step-1 already exists.*other weights"):
        publisher.save(1).wait()
    assert_same(load(tmp_path / "step-1"), first)


def test_a_save_that_fails_midway_leaves_nothing_and_cancels_no_swap(receive, publish_to, tmp_path):
    model, engine = models.llama(), models.llama(1)
    publisher = publish_to(model, receive(engine), checkpoints=tmp_path, transport="tcp")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        update = publisher.publish(1, save=True)
        outside.until(update.done)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    update.wait("serving")
    assert_same(engine, model)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(weightsync.CheckpointError, match=r"cannot save step 1.*too large"):
        publisher.publish(2)
    assert_same(load(publisher.publish(2, save=True).wait().checkpoint), model)


def test_a_failed_engine_cancels_no_save(receive, publish_to, tmp_path):
    model = models.llama()
    receiver = receive(models.llama(1).to(HALF))
    publisher = publish_to(model, receiver, checkpoints=tmp_path)
    receiver.close()
    update = publisher.publish(1, save=True)
    assert_same(load(update.wait("saved").checkpoint), weights_of(model, HALF))
    with pytest.raises(weightsync.EngineError, match="step 1"):
        publisher.publish(2, save=True)
    publisher.close()
    assert_same(load(tmp_path / "step-2"), weights_of(model, HALF))


def test_an_exception_in_the_trainer_still_finishes_its_save(tmp_path):
    model = models.llama()
    with pytest.raises(KeyError), weightsync.Publisher(model, checkpoints=tmp_path) as publisher:
        publisher.publish(1, save=True)
        raise KeyError
    assert_same(load(tmp_path / "step-1"), model)


def test_a_trainer_killed_while_saving_leaves_no_half_checkpoint(tmp_path):
    script = """if True:
        import itertools, sys, torch, weightsync
        publisher = weightsync.Publisher({"w": torch.ones(20_000_000)}, checkpoints=sys.argv[1])
        for step in itertools.count():
            publisher.save(step)
    """
    with subprocess.Popen([sys.executable, "-c", script, tmp_path]) as trainer:
        try:
            outside.until(lambda: any(tmp_path.glob("*step-1*")))
        finally:
            trainer.kill()
    assert trainer.returncode == -signal.SIGKILL
    assert {outside.run("verify", folder).returncode for folder in tmp_path.glob("step-*")} == {0}


def test_saving_needs_a_folder_that_can_be_written(publish_to, tmp_path):
    with pytest.raises(weightsync.CheckpointError, match="checkpoints="):
        publish_to(models.llama()).publish(1, save=True)
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="will fail"):
        publisher = publish_to(models.llama(), checkpoints=tmp_path / "file" / "run")
    with pytest.raises(weightsync.CheckpointError, match="Not a directory"):
        publisher.save(1).wait()
