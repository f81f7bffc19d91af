"""An export loads, by transformers, PEFT or diffusers, as the model that it came from."""

import copy
import json
import shutil
import warnings

import diffusers
import lightning
import peft
import pytest
import safetensors.torch
import torch
import transformers

import models
import stored_runs
import value_head
import weightsync
from architectures import assert_computes, build, logits_of
from draft_layers import DRAFT_LAYER, save_with_draft_layer
from hadamard import HADAMARD, HadamardLinear
from outside import run
from reference import assert_same, frozen
from value_head import WithValueHead


@pytest.fixture
def save(publish_to, tmp_path):
    def save(model, *receivers, export="auto", **options):
        folder = tmp_path / f"run {len(list(tmp_path.iterdir()))}"
        checkpoints = weightsync.Checkpoints(folder, export=export)
        publisher = publish_to(model, *receivers, checkpoints=checkpoints, **options)
        return publisher.publish(1, save=True).wait().checkpoint

    return save


def loaded(cls, folder):
    model, notes = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values())
    return model


def with_adapter(base, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(base, folder)


@pytest.mark.parametrize(
    ("architecture", "rules"),
    [
        ("llama", {"skip": "lm_head"}),
        ("llama", {"skip": r"norm\.weight$"}),
        ("llama", {"rename": {"^": "language_model."}}),
        ("mixtral", {"skip": r"experts\.1\.w2"}),
        ("llava", {"skip": "vision_tower"}),
    ],
    ids=str,
)
def test_the_rules_shape_what_engines_get_and_not_the_export(save, receive, architecture, rules):
    model, engine = build(architecture), build(architecture, seed=1)
    models.perturb(model)
    saved = save(model, receive(engine, **rules), **rules)
    assert_same(loaded(type(model), saved), model)
    expected = dict(weightsync.full_tensors(model, **rules))
    assert_same(dict(weightsync.full_tensors(engine, **rules)), expected)
    assert ("skip" in rules) != torch.equal(*(logits_of(m, architecture) for m in (engine, model)))


def test_the_rules_still_apply_to_what_the_models_class_lacks(save):
    model = build("llama")
    expected = frozen(model)
    model.probe = torch.nn.Linear(16, 1)
    model.head = model._modules.pop("lm_head")
    saved = save(model, skip=["probe", "embed_tokens"], rename={"^head": "lm_head"})
    assert_same(loaded(type(model), saved), expected)


def test_a_skipped_head_stays_in_a_saved_adapter(save):
    model = models.with_lora(build("llama"), target_modules=["q_proj", "lm_head"])
    saved = save(model, skip="lm_head", export="adapter")
    assert_computes(with_adapter(build("llama"), saved), "llama", logits_of(model, "llama"))


class Learner(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.pretrained_model, self.v_head = model, torch.nn.Linear(16, 1)


@pytest.mark.parametrize(
    ("holder", "architecture"),
    [(WithValueHead, "deep_and_tied"), (WithValueHead, "mixtral"), (Learner, "llama")],
)
def test_a_value_head_goes_into_a_file_of_its_own(save, receive, holder, architecture):
    model = holder(build(architecture))
    inner, saved = model.pretrained_model, save(model)
    assert_same(loaded(transformers.AutoModelForCausalLM, saved), inner)
    head = {f"v_head.{name}": each for name, each in model.v_head.state_dict().items()}
    assert_same(safetensors.torch.load_file(saved / "extra.safetensors"), head)
    again, plain = holder(build(architecture, seed=1)), build(architecture, seed=1)
    weightsync.resume(saved, again, weights_only=True)
    assert_same(again, model)
    url = receive(plain).url
    assert "no place for v_head" in run("push", saved, url).stderr
    assert_same(plain, inner)
    assert run("verify", saved, url).returncode == 0


def test_an_engine_with_a_value_head_takes_its_checkpoint_back(save, receive):
    model, engine = WithValueHead(build("llama")), WithValueHead(build("llama", seed=1))
    url, saved = receive(engine).url, save(model)
    assert run("push", saved, url).returncode == run("verify", saved, url).returncode == 0
    assert_same(engine, model)
    (saved / "extra.safetensors").unlink()
    assert "extra.safetensors is missing" in run("verify", saved).stdout


def test_a_part_may_have_a_name_that_the_model_has_too(save):
    def holder(seed):
        model = build("llama", seed)
        return torch.nn.ModuleDict({"policy": model, "lm_head": torch.nn.Linear(16, 2, False)})

    saved = save(model := holder(0))
    assert_same(loaded(transformers.AutoModelForCausalLM, saved), model["policy"])
    weightsync.resume(saved, again := holder(1), weights_only=True)
    assert_same(again, model)


def test_a_value_head_beside_an_adapter_goes_into_a_file_of_its_own(save):
    model = WithValueHead(models.with_lora(build("llama")))
    saved = save(model, export="adapter")
    expected = logits_of(model.pretrained_model, "llama")
    assert_computes(with_adapter(build("llama"), saved), "llama", expected)
    again = WithValueHead(models.with_lora(build("llama")))
    models.perturb(again)
    weightsync.resume(saved, again, weights_only="adapter")
    assert_same(again, model)


def unet(seed=0):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 2}
    return diffusers.UNet2DModel(sample_size=4, attention_head_dim=4, **blocks, **sizes).eval()


@pytest.mark.parametrize("shard_size", ["5GB", "20KB"])
def test_a_diffusers_model_loads_with_its_lora_merged(publish_to, receive, tmp_path, shard_size):
    model, image = unet(), torch.randn(1, 3, 4, 4)
    model = models.with_lora(model, target_modules=["to_q", "to_v"])
    checkpoints = weightsync.Checkpoints(tmp_path, shard_size=shard_size)
    saved = publish_to(model, checkpoints=checkpoints).save(1).wait().checkpoint
    engine, again = unet(1), unet(2)
    assert run("push", saved, receive(engine).url).returncode == 0
    weightsync.resume(saved, again, weights_only=True)
    for found in (loaded(diffusers.UNet2DModel, saved), engine, again):
        torch.testing.assert_close(found(image, 3).sample, model(image, 3).sample)


class Logged(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


def wrapped(wrap):
    model = build("llama")
    for layer in model.model.layers:
        layer.self_attn.q_proj = wrap(layer.self_attn.q_proj)
    model.model.layers[0].mlp.up_proj = wrap(model.model.layers[0].mlp.up_proj)
    return model


def targets(inner):
    return [
        {},
        {"target_modules": [f"q_proj.{inner}", "v_proj"], "rank_pattern": {f"q_proj.{inner}": 2}},
        {"target_modules": rf".*\.{inner}", "use_dora": True},
        {"target_modules": ["v_proj"], "modules_to_save": [f"up_proj.{inner}"]},
    ]


@pytest.mark.parametrize("settings", targets("linear"), ids=str)
def test_an_adapter_loads_onto_the_restored_wrappers_as_pefts_own_does(save, tmp_path, settings):
    model = models.with_lora(wrapped(lambda layer: HadamardLinear(layer, 4, 3)), **settings)
    models.perturb(model)
    saved = save(model, wrappers=[HADAMARD], export="adapter")
    found = with_adapter(HADAMARD.restore(build("llama"), saved), saved)
    assert_computes(found, "llama", logits_of(model, "llama"))
    model.save_pretrained(tmp_path / "peft")
    files = (folder / "adapter_model.safetensors" for folder in (saved, tmp_path / "peft"))
    assert_same(*map(safetensors.torch.load_file, files))
    with pytest.raises(weightsync.Error, match="Restore the wrappers on the base model first"):
        HADAMARD.restore(models.with_lora(build("llama")), saved)


@pytest.mark.parametrize("settings", targets("layer"), ids=str)
def test_an_adapter_under_wrappers_that_change_nothing_loads_onto_the_plain_base(save, settings):
    model = models.with_lora(wrapped(Logged), **settings)
    models.perturb(model)
    saved = save(model, wrappers=[weightsync.Wrapper(Logged, inner="layer")], export="adapter")
    assert_computes(with_adapter(build("llama"), saved), "llama", logits_of(model, "llama"))


def test_a_sidecar_that_is_missing_is_said_to_be(tmp_path):
    with pytest.raises(weightsync.CheckpointError, match="the file does not exist"):
        HADAMARD.restore(build("llama"), tmp_path)
    with pytest.raises(weightsync.CheckpointError, match="there is no folder"):
        HADAMARD.restore(build("llama"), tmp_path / "absent")


def draft_count(folder):
    return transformers.AutoConfig.from_pretrained(folder).num_nextn_predict_layers


def test_draft_layers_are_carried_over_also_after_their_source_is_gone(
    publish_to, receive, tmp_path
):
    draft = save_with_draft_layer(tmp_path / "source")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    engine = copy.deepcopy(model)
    publisher = publish_to(model, checkpoints=tmp_path / "run")
    publisher.save(1).wait()
    shutil.rmtree(tmp_path / "source")
    models.perturb(model)
    saved = publisher.save(2).wait().checkpoint
    found = safetensors.torch.load_file(saved / "model.safetensors")
    assert_same({name: t for name, t in found.items() if name.startswith(DRAFT_LAYER)}, draft)
    assert draft_count(saved) == 1
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(saved), model)
    url = receive(engine).url
    assert run("push", saved, url).returncode == run("verify", saved, url).returncode == 0
    assert_same(engine, model)


@pytest.mark.parametrize("cause", ["no source", "fewer layers", "another vocabulary"])
def test_draft_layers_that_cannot_be_carried_over_leave_the_config(save, tmp_path, cause):
    save_with_draft_layer(source := tmp_path / "source")
    changes = {"num_hidden_layers": 1} if cause == "fewer layers" else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(source, **changes)
    if cause == "no source":
        shutil.rmtree(source)
    elif cause == "another vocabulary":
        model.resize_token_embeddings(70, mean_resizing=False)
    saved = save(model)
    assert (draft_count(saved), model.config.num_nextn_predict_layers) == (0, 1)
    assert_same(loaded(type(model), saved), model)
    assert weightsync.resume(saved, model, weights_only=True) == 1


def test_checkpoints_of_release_0_1_verify_and_resume(receive):
    """format_1/ was written by that release, after the first two of these steps."""
    folder, unbroken = stored_runs.FOLDER, value_head.smallest()
    optimizer = models.optimizer_for(unbroken)
    losses = [models.train_step(unbroken, optimizer, step) for step in range(5)]
    model = value_head.smallest(1)
    state = {"optimizer": models.optimizer_for(model)}
    assert weightsync.resume(folder, model, state=state, name="step-2") == 2
    assert state["seen"] == [1, 2]
    warm, engine = value_head.smallest(2), value_head.smallest(3)
    weightsync.resume(folder / "weights", warm, weights_only=True)
    assert run("push", folder / "weights", receive(engine).url).returncode == 0
    for found in (warm, engine):
        assert_same(found, model)
    resumed = [models.train_step(model, state["optimizer"], step) for step in (2, 3, 4)]
    assert resumed == pytest.approx(losses[2:], rel=1e-4)
    verdict = json.loads(run("verify", "--json", folder / "step-2", folder / "weights").stdout)
    assert verdict["equal"] and [each["damage"] for each in verdict["weights"]] == [[], []]
