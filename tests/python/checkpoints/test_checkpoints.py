"""What `save=True` leaves on disk."""

import json
import resource
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers

import models
import outside
import weightsync
from reference import CONVERTIBLE, assert_same, digest, fold, frozen, weights_of
from runs import names_in
from weightsync._commands.demo.tiny import save_tiny_model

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
    assert (checkpoints.folder / "latest").resolve() == saved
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
    model = {name: (torch.rand(3, 700) * 99).to(dtype) for name, dtype in CONVERTIBLE.items()}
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
    assert names_in(tmp_path) == [".weightsync-lock"]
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


def test_saving_needs_a_folder_that_can_be_written(publish_to, tmp_path):
    with pytest.raises(weightsync.CheckpointError, match="checkpoints="):
        publish_to(models.llama()).publish(1, save=True)
    (tmp_path / "file").touch()
    with pytest.warns(RuntimeWarning, match="will fail"):
        publisher = publish_to(models.llama(), checkpoints=tmp_path / "file" / "run")
    with pytest.raises(weightsync.CheckpointError, match="Not a directory"):
        publisher.save(1).wait()


@pytest.mark.parametrize(
    ("size", "count"), [("20KB", 20_000), ("0.04 MiB", 41_943), (10**9, 10**9)]
)
def test_its_files_have_the_size_that_is_asked_for(publish_to, tmp_path, size, count):
    model = models.llama()
    model.save_pretrained(tmp_path / "theirs", max_shard_size=count)
    checkpoints = weightsync.Checkpoints(tmp_path, shard_size=size)
    saved = publish_to(model, checkpoints=checkpoints).save(1).wait().checkpoint
    ours, theirs = (
        {f.name for f in each.glob("*.safetensors")} for each in (saved, tmp_path / "theirs")
    )
    assert ours == theirs
    assert_same(load(saved), model)


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_config_follows_a_vocabulary_that_has_grown(publish_to, tmp_path, by_hand):
    model = models.llama(vocab_size=32, tie_word_embeddings=False)
    publisher = publish_to(model, checkpoints=tmp_path)
    publisher.save(1)
    if by_hand:
        model.set_input_embeddings(torch.nn.Embedding(35, 28))
        model.set_output_embeddings(torch.nn.Linear(28, 35, bias=False))
    else:
        model.resize_token_embeddings(35, mean_resizing=False)
    assert_same(load(publisher.save(2).wait().checkpoint), model)
    model.generation_config.max_length, model.config.rms_norm_eps = 7, 0.5
    loaded = load(publisher.save(3).wait().checkpoint)
    assert (loaded.generation_config.max_length, loaded.config.rms_norm_eps) == (7, 0.5)


def test_the_export_is_chosen_apart_from_what_is_served(receive, publish_to, tmp_path):
    model = models.with_lora(models.llama(), modules_to_save=["norm"])
    models.perturb(model)
    saved = {}
    for export, merge in [("adapter", True), ("trainable", True), ("model", False)]:
        engine = (
            models.llama(1) if merge else models.with_lora(models.llama(), modules_to_save=["norm"])
        )
        checkpoints = weightsync.Checkpoints(tmp_path / export, export=export)
        publisher = publish_to(model, receive(engine), checkpoints=checkpoints, merge=merge)
        saved[export] = publisher.publish(1, save=True).wait().checkpoint
        torch.testing.assert_close(models.loss_of(engine, 0), models.loss_of(model, 0))
        assert outside.run("verify", saved[export]).returncode == 0
    assert_same(peft.PeftModel.from_pretrained(models.llama(), saved["adapter"]), model)
    assert_same(load(saved["model"]), weights_of(model, torch.float32))
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert_same(
        safetensors.torch.load_file(saved["trainable"] / "trainable.safetensors"), trainable
    )


def test_a_processor_is_saved_with_its_tokenizer(publish_to, tmp_path):
    save_tiny_model(tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    processor = transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(40), tokenizer)
    checkpoints = weightsync.Checkpoints(tmp_path / "run", processor=processor)
    saved = publish_to(models.llama(), checkpoints=checkpoints).save(1).wait().checkpoint
    loaded = transformers.WhisperProcessor.from_pretrained(saved)
    assert loaded.feature_extractor.feature_size == 40
    assert loaded.tokenizer.encode("hello") == tokenizer.encode("hello")


OWN_CODE = {
    "own_factor.py": "FACTOR = 3",
    "own_model.py": """
import torch, transformers
from .own_factor import FACTOR

class OwnConfig(transformers.PretrainedConfig):
    model_type = "own"

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig
    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(2, 2)
        self.post_init()
    def forward(self, x):
        return self.layer(x) * FACTOR
""",
    "config.json": json.dumps(
        {
            "model_type": "own",
            "auto_map": {"AutoConfig": "own_model.OwnConfig", "AutoModel": "own_model.OwnModel"},
        }
    ),
}


def test_a_remote_code_model_brings_its_code(publish_to, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache")
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own").mkdir()
    for name, text in OWN_CODE.items():
        (tmp_path / "own" / name).write_text(text)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "own", trust_remote_code=True)
    model = transformers.AutoModel.from_config(config, trust_remote_code=True)
    saved = publish_to(model, checkpoints=tmp_path / "run").save(1).wait().checkpoint
    assert set(OWN_CODE) <= set(names_in(saved))
    loaded = transformers.AutoModel.from_pretrained(saved, trust_remote_code=True)
    assert torch.equal(loaded(torch.ones(2)), model(torch.ones(2)))


def test_coreutils_accept_its_checksums_and_they_cover_every_file(publish_to, tmp_path):
    checkpoints = weightsync.Checkpoints(tmp_path, checksums=["sha256", "md5"])
    saved = publish_to(models.llama(), checkpoints=checkpoints).save(1, state={}).wait().checkpoint
    for tool, sums in [("sha256sum", "SHA256SUMS"), ("md5sum", "MD5SUMS")]:
        said = subprocess.check_output([tool, "--strict", "-c", sums], cwd=saved, text=True)
        assert len(said.splitlines()) == sum(path.is_file() for path in saved.rglob("*")) - 3


def test_stray_shards_are_ignored_and_links_as_in_a_hub_cache_are_read(publish_to, tmp_path):
    model, other = models.llama(), models.llama(1)
    checkpoints = weightsync.Checkpoints(tmp_path / "blobs", shard_size="20KB")
    saved = publish_to(model, checkpoints=checkpoints).save(1, state={}).wait().checkpoint
    subprocess.run(["cp", "-rs", saved, tmp_path / "linked"], check=True)
    stray = tmp_path / "linked" / "model-00001-of-00009.safetensors"
    safetensors.torch.save_file({"model.norm.weight": torch.zeros(28)}, stray)
    assert outside.run("verify", tmp_path / "linked", saved).returncode == 0
    assert weightsync.resume(tmp_path / "linked", other) == 1
    assert_same(other, model)
