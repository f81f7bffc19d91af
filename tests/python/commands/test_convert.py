"""`weightsync convert`, and `push` with an adapter, on files that the real libraries write."""

import argparse
import copy
import json
import os
import pty
import subprocess
import sys

import lightning
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers

import architectures
import models
import outside
import weightsync
from reference import CONVERTIBLE, assert_same, weights_of
from runs import names_in
from weightsync._commands import convert as command
from weightsync._commands.demo.tiny import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def convert(tmp_path):
    def convert(source, **options):
        given = dict.fromkeys(["config", "base", "adapter", "key", "dtype"]) | {"shard_size": "5GB"}
        given |= {key: str(value) for key, value in options.items()}
        out = tmp_path / f"out {len(names_in(tmp_path))}"
        command.run(str(source), str(out), **given)
        return out

    return convert


def with_config(model, folder):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    return folder


def assert_loads_as(folder, model):
    loaded, notes = type(model).from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not any(notes.values())
    assert_same(loaded, model)


@pytest.mark.parametrize("architecture", ["deep_and_tied", "gpt2", "t5", "mixtral", "llava"])
def test_a_distributed_checkpoint_becomes_the_model(convert, tmp_path, architecture):
    model = architectures.build(architecture)
    moments = {name: {"exp_avg": p * 2} for name, p in model.named_parameters()}
    state = {"app": {"model": model.state_dict(), "optim": {"state": moments}, "step": 3}}
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    out = convert(tmp_path / "dcp", config=with_config(model, tmp_path / "config"))
    assert_loads_as(out, model)
    expected = architectures.as_saved(model)
    assert_same(safetensors.torch.load_file(out / "model.safetensors"), expected)
    bare = convert(tmp_path / "dcp") / "model.safetensors"
    assert_same(safetensors.torch.load_file(bare), model)
    assert_loads_as(convert(out, dtype="bfloat16", shard_size="9KB"), model.bfloat16())


class Learner(lightning.LightningModule):
    def __init__(self, options):
        super().__init__()
        self.save_hyperparameters()
        self.policy, self.reference = models.llama(), models.llama(1).requires_grad_(False)

    def training_step(self, batch):
        return models.loss_of(self.policy, 0)

    def configure_optimizers(self):
        return models.optimizer_for(self)


def test_lightning_and_fabric_checkpoints_become_the_model(convert, tmp_path):
    learner = Learner(argparse.Namespace(where=tmp_path))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", **quiet)
    trainer.fit(learner, torch.utils.data.DataLoader([0]))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    config = with_config(learner.policy, tmp_path / "config")
    with pytest.raises(
        weightsync.Error, match=r"state_dict\.policy and state_dict\.reference.*--key"
    ):
        convert(tmp_path / "last.ckpt", config=config)
    assert_loads_as(
        convert(tmp_path / "last.ckpt", config=config, key="state_dict.policy"), learner.policy
    )
    fabric = lightning.Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(learner.policy, trainer.optimizers[0])
    fabric.save(tmp_path / "fabric.ckpt", {"net": model, "optimizer": optimizer, "step": 1})
    assert_loads_as(convert(tmp_path / "fabric.ckpt", config=config), learner.policy)


def test_wrapper_prefixes_go_and_no_code_in_the_file_runs(convert, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    model = models.llama().bfloat16()
    state = {
        f"module._orig_mod.{name}".replace(".mlp", "._checkpoint_wrapped_module.mlp"): tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
    }
    torch.save(state | {"trap": Trap()}, tmp_path / "state.pt")
    assert_loads_as(
        convert(tmp_path / "state.pt", config=with_config(model, tmp_path / "c")), model
    )
    assert_same(
        safetensors.torch.load_file(convert(tmp_path / "state.pt") / "model.safetensors"), model
    )
    assert not (tmp_path / "sprung").exists()


def test_views_and_every_dtype_are_read_as_torch_reads_them(convert, tmp_path):
    whole = torch.rand(6, 8) * 99
    state = {str(d): whole.to(d)[1:, ::3].T for d in CONVERTIBLE.values()}
    torch.save(state | {"none": whole[:0], "one": whole[2, 2]}, tmp_path / "state.pt")
    found = safetensors.torch.load_file(convert(tmp_path / "state.pt") / "model.safetensors")
    assert_same(found, torch.load(tmp_path / "state.pt"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"modules_to_save": ["norm"]},
        {"init_lora_weights": "olora"},
        {"grows": True},
    ],
    ids=str,
)
def test_a_base_and_an_adapter_become_what_the_trainer_computes(convert, tmp_path, options):
    models.llama().save_pretrained(tmp_path / "base")
    base, options = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"),
        dict(options),
    )
    if options.pop("grows", False):
        base.resize_token_embeddings(70, mean_resizing=False)
    model = models.with_lora(base, **options)
    models.perturb(model)
    model.save_pretrained(tmp_path / "adapter")
    merged = convert(tmp_path / "base", adapter=tmp_path / "adapter")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(merged)
    torch.testing.assert_close(models.loss_of(loaded, 0), models.loss_of(model, 0))


def test_a_state_dict_with_an_adapter_needs_its_config(convert, tmp_path):
    config = with_config(models.llama(), tmp_path / "config")
    model = models.with_lora(models.llama(), modules_to_save=["norm"])
    models.perturb(model)
    torch.save({"model": model.state_dict()}, tmp_path / "state.pt")
    model.peft_config["default"].save_pretrained(tmp_path / "adapter")
    with pytest.raises(weightsync.Error, match="does not tell its scale"):
        convert(tmp_path / "state.pt", config=config)
    out = convert(tmp_path / "state.pt", config=config, adapter=tmp_path / "adapter")
    assert_same(
        transformers.AutoModelForCausalLM.from_pretrained(out), weights_of(model, torch.float32)
    )


def test_a_shifted_base_is_not_shifted_again_and_no_kernel_is_fetched(convert, tmp_path):
    config = with_config(models.llama(), tmp_path / "config") / "config.json"
    config.write_text(config.read_text().replace("{", '{"attn_implementation": "no/kernel",', 1))
    model = models.with_lora(models.llama(), init_lora_weights="olora")
    torch.save({"model": model.state_dict(), "epoch": 3}, tmp_path / "state.pt")
    model.peft_config["default"].save_pretrained(tmp_path / "adapter")
    out = convert(tmp_path / "state.pt", config=config, adapter=tmp_path / "adapter")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(models.loss_of(loaded, 0), models.loss_of(model, 0))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("base/config.json", {"hidden_act": "SILU"}, "the value 'SILU' is unknown"),
        ("base/config.json", {"vocab_size": "64"}, "vocab_size"),
        ("base/generation_config.json", {"max_new_tokens": -1}, "max_new_tokens"),
        ("adapter/adapter_config.json", {"peft_type": "lora"}, "the value 'lora' is unknown"),
        ("adapter/adapter_config.json", {"lora_dropout": 7}, "dropout"),
    ],
)
def test_a_bad_setting_is_refused_with_its_file(convert, tmp_path, file, change, cause):
    models.llama().save_pretrained(tmp_path / "base")
    models.with_lora(models.llama()).save_pretrained(tmp_path / "adapter")
    path = tmp_path / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(weightsync.CheckpointError, match=f"{file} has a setting .*{cause}"):
        convert(tmp_path / "base", adapter=tmp_path / "adapter")


def test_with_no_config_it_takes_the_model_out_of_its_holder(convert, tmp_path):
    model = models.llama()
    torch.save({"model": model.state_dict(), "opt": {"m": torch.ones(1)}}, tmp_path / "state.pt")
    assert_same(
        safetensors.torch.load_file(convert(tmp_path / "state.pt") / "model.safetensors"), model
    )


def test_what_cannot_be_converted_is_named_and_leaves_nothing(convert, tmp_path):
    model = models.llama()
    config, state = with_config(model, tmp_path / "config"), model.state_dict()
    torch.save(state | {"value_head.weight": torch.ones(1)}, tmp_path / "more.pt")
    torch.save({n: t for n, t in state.items() if "norm" not in n}, tmp_path / "less.pt")
    torch.save(models.llama(intermediate_size=8).state_dict(), tmp_path / "other.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "more.pt").read_bytes()[:-99])
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    os.truncate(tmp_path / "dcp" / "__0_0.distcp", 999)
    before = names_in(tmp_path)
    for source, text in [
        ("more.pt", "value_head.weight, for which the config has no place"),
        ("less.pt", "lacks model.layers.0.input_layernorm.weight"),
        ("other.pt", r"is \[8, 28\], where the config gives \[43, 28\]"),
        ("cut.pt", "cut short"),
        ("dcp", "distcp is cut short"),
        ("absent", "no such file"),
    ]:
        with pytest.raises(weightsync.CheckpointError, match=text):
            convert(tmp_path / source, config=config)
    with pytest.raises(weightsync.CheckpointError, match="already exists"):
        command.run(str(tmp_path / "more.pt"), str(config), None, None, None, None, "1GB")
    assert names_in(tmp_path) == before


def test_the_command_takes_little_memory_and_shows_its_progress(tmp_path):
    torch.save({str(i): torch.full((2_000_000,), i / 2) for i in range(40)}, tmp_path / "big.pt")
    script = """if True:
        import sys, weightsync._commands.convert
        from weightsync._commands import main
        from pathlib import Path
        def peak(): return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        before = peak()
        assert main() == 0
        print((peak() - before) // 1000)
    """
    screen, terminal = pty.openpty()
    arguments = [sys.executable, "-c", script, "convert", tmp_path / "big.pt", tmp_path / "out"]
    said = subprocess.check_output(arguments, stderr=terminal)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert b"reading  [" in shown.read(4096)
    assert int(said.split()[-1]) < 100  # MB, of 320
    assert safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")["39"][-1] == 19.5


def test_push_merges_an_adapter_and_convert_keeps_the_tokenizer(
    receive, publish_to, convert, tmp_path
):
    save_tiny_model(tmp_path / "base")
    engine = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base").float()
    model = models.with_lora(copy.deepcopy(engine))
    saved = publish_to(model, checkpoints=tmp_path / "run", merge=False).save(7).wait().checkpoint
    receiver = receive(engine)
    done = outside.run("push", tmp_path / "base", receiver.url, "--adapter", saved)
    assert "serves step 7" in done.stdout, done.stderr
    assert_same(engine, weights_of(model, torch.float32))
    command = "push", tmp_path / "base", receiver.url, "--json"
    (plain,) = json.loads(outside.run(*command).stdout)
    (merged,) = json.loads(outside.run(*command, "--adapter", saved).stdout)
    assert merged == plain | {"version": 7, "seconds": merged["seconds"]}
    folders = convert(tmp_path / "base", adapter=saved), tmp_path / "base"
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, folders)
    assert ours.encode("hello") == theirs.encode("hello")


@pytest.mark.parametrize("kind", ["export", "torch", "dcp", "lora"])
def test_the_trained_parameters_and_their_base_become_a_whole_model(convert, tmp_path, kind):
    model, source, options = architectures.build("mixtral"), tmp_path / "trained", {}
    model.save_pretrained(base := tmp_path / "base")
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "layers.1." in name
    if kind == "lora":
        model = models.with_lora(model, target_modules=["q_proj"], modules_to_save=["lm_head"])
        model.peft_config["default"].save_pretrained(options.setdefault("adapter", tmp_path / "a"))
    models.perturb(model)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    if kind == "torch":
        torch.save({"model": trained}, source)
    elif kind == "dcp":
        dcp.save({"app": {"model": trained}}, checkpoint_id=source)
    else:
        checkpoints = weightsync.Checkpoints(source, export="trainable")
        with weightsync.Publisher(model, checkpoints=checkpoints) as publisher:
            source = publisher.save(1).wait().checkpoint
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        convert(source, base=base, **options)
    )
    assert_same(loaded, weights_of(model, torch.float32))
    if kind == "torch":
        with pytest.raises(weightsync.Error, match="give its model as --base"):
            convert(source, config=base)
        torch.save({"model": trained | {"value_head": torch.ones(1)}}, source)
        with pytest.raises(weightsync.Error, match="value_head, for which the config has no place"):
            convert(source, base=base)
