"""A folder that from_pretrained loads works with `push`, `verify`, `convert` and `resume`."""

import json
import os
import re

import hypothesis
import peft
import pytest
import safetensors.torch
import torch
import transformers as hf
from hypothesis import strategies as st

import architectures
import models
import weightsync
from draft_layers import DRAFT_LAYER, save_with_draft_layer
from outside import run
from reference import assert_same, frozen
from weightsync._commands import convert as command

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}


def convert(source, out, **options):
    given = dict.fromkeys(["config", "adapter", "key", "dtype"]) | {"shard_size": "5GB"}
    command.run(str(source), str(out), **given | {k: str(v) for k, v in options.items()})
    return out


def rewrite(folder, change):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    safetensors.torch.save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def renamed(tensors, *rules):
    for pattern, replacement in rules:
        tensors = {re.sub(pattern, replacement, name): each for name, each in tensors.items()}
    return tensors


def randomised(model):
    models.perturb(model)  # norms and biases too
    return model


def old_bert(folder):
    """As google-bert/bert-base-uncased is, with a pooler and a second head."""
    config = hf.BertConfig(vocab_size=67, **SIZES)
    randomised(hf.BertForPreTraining(config)).save_pretrained(folder)
    legacy = ("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta")
    rewrite(folder, lambda tensors: renamed(tensors, *legacy))
    return hf.BertForMaskedLM


def bert_for_its_base(folder):
    old_bert(folder)
    return hf.BertModel


def old_gpt2(folder):
    randomised(architectures.build("gpt2")).save_pretrained(folder)
    masks = {f"h.{i}.attn.bias": torch.ones(1, 1, 4, 4).tril() for i in range(2)}
    rewrite(folder, lambda tensors: renamed(tensors, (r"^transformer\.", "")) | masks)
    return hf.GPT2LMHeadModel


def old_wav2vec2(folder):
    convolutions = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [3]}
    config = hf.Wav2Vec2Config(**SIZES, **convolutions, num_conv_pos_embeddings=4)
    randomised(hf.Wav2Vec2Model(config)).save_pretrained(folder)
    legacy = [(f"parametrizations.weight.original{i}", f"weight_{c}") for i, c in enumerate("gv")]
    rewrite(folder, lambda tensors: renamed(tensors, *legacy))
    return hf.Wav2Vec2Model


def clip_for_its_tower(folder):
    vision = SIZES | {"image_size": 4, "patch_size": 2}
    randomised(hf.CLIPVisionModel(hf.CLIPVisionConfig(**vision))).save_pretrained(folder)
    rewrite(folder, lambda tensors: renamed(tensors, (r"^(vision_model\.)?", "vision_model.")))
    return hf.CLIPVisionModel


def saved_by_transformers(architecture, **options):
    def make(folder):
        model = randomised(architectures.build(architecture))
        model.save_pretrained(folder, **options)
        return type(model)

    return make


def with_draft_layer(folder):
    save_with_draft_layer(folder)
    return hf.DeepseekV3ForCausalLM


FOLDERS = {
    each.__name__: each
    for each in (old_bert, bert_for_its_base, old_gpt2, old_wav2vec2, clip_for_its_tower)
} | {
    "with_draft_layer": with_draft_layer,
    "sharded_t5": saved_by_transformers("t5", max_shard_size="9KB"),
    "mixtral": saved_by_transformers("mixtral"),
    "fused_mixtral": saved_by_transformers("mixtral", save_original_format=False),
    "llava_as_in_memory": saved_by_transformers("llava", save_original_format=False),
}


@pytest.mark.parametrize("kind", FOLDERS)
def test_each_command_takes_what_from_pretrained_takes(receive, tmp_path, kind):
    cls = FOLDERS[kind](source := tmp_path / "source")
    expected, notes = cls.from_pretrained(source, output_loading_info=True)
    assert not notes["missing_keys"]
    engine, warm = cls(expected.config), cls(expected.config)
    url = receive(engine).url
    assert run("verify", source, url).returncode == 1
    for command_line in (["push", source, url], ["verify", source, url]):
        assert (done := run(*command_line)).returncode == 0, done.stdout + done.stderr
    assert weightsync.resume(source, warm, weights_only=True) == 0
    out = convert(source, tmp_path / "out")
    for found in (engine, warm, cls.from_pretrained(out)):
        assert_same(found, expected)
    assert run("verify", source, out).stdout.endswith("\nequal\n")


def test_an_engine_loaded_under_old_names_takes_a_folder_with_new_ones(receive, tmp_path):
    engine = old_bert(tmp_path / "old").from_pretrained(tmp_path / "old")
    model = randomised(hf.BertForMaskedLM(engine.config))
    model.save_pretrained(tmp_path / "new")
    url = receive(engine).url
    for verb in ("push", "verify"):
        assert run(verb, tmp_path / "new", url).returncode == 0
    assert_same(engine, model)


def test_a_tied_folder_fills_both_tensors_of_an_untied_model(receive, tmp_path):
    models.llama().save_pretrained(tmp_path)
    engine, warm = (models.llama(1, tie_word_embeddings=False) for _ in range(2))
    assert run("push", tmp_path, receive(engine).url).returncode == 0
    weightsync.resume(tmp_path, warm, weights_only=True)
    for found in (engine, warm):
        assert_same(found, models.llama())
    models.llama(tie_word_embeddings=False).save_pretrained(tmp_path)
    with pytest.raises(weightsync.Mismatch, match=r"the model ties .* the checkpoint does not"):
        weightsync.resume(tmp_path, models.llama(), weights_only=True)


def test_a_missing_tensor_is_refused_and_so_is_an_extra_one_with_no_config(receive, tmp_path):
    engine = old_bert(tmp_path).from_pretrained(tmp_path)
    url, before = receive(engine).url, frozen(engine)
    config = (tmp_path / "config.json").rename(tmp_path / "elsewhere")
    assert "bert.pooler.dense.bias [16] is in the" in run("push", tmp_path, url).stderr
    config.rename(tmp_path / "config.json")
    rewrite(tmp_path, lambda found: {n: t + 1 for n, t in found.items() if "key.bias" not in n})
    assert "key.bias [16] is in the engine" in run("push", tmp_path, url).stderr
    with pytest.raises(weightsync.Mismatch, match=r"key\.bias is not in the checkpoint"):
        weightsync.resume(tmp_path, engine, weights_only=True)
    assert_same(engine, before)


def test_an_adapter_is_merged_into_a_folder_with_old_names_and_extra_tensors(tmp_path):
    old_bert(source := tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"architectures": ["BertForMaskedLM"]}))
    model = models.with_lora(hf.BertForMaskedLM.from_pretrained(source), target_modules=["query"])
    model.save_pretrained(tmp_path / "adapter")
    out = convert(source, tmp_path / "out", adapter=tmp_path / "adapter")
    expected = model.merge_and_unload().state_dict()
    torch.testing.assert_close(hf.BertForMaskedLM.from_pretrained(out).state_dict(), expected)


@pytest.mark.parametrize("way", ["as it is", "with an adapter", "from a state dict"])
def test_convert_carries_draft_layers_over(tmp_path, way):
    draft = save_with_draft_layer(source := tmp_path / "source")
    model, options = hf.AutoModelForCausalLM.from_pretrained(source), {}
    if way == "with an adapter":
        models.with_lora(model, target_modules=["o_proj"]).save_pretrained(tmp_path / "adapter")
        options = {"adapter": tmp_path / "adapter"}
    elif way == "from a state dict":
        torch.save(model.state_dict(), tmp_path / "state.pt")
        source, options = tmp_path / "state.pt", {"config": source}
    out = convert(source, tmp_path / "out", **options)
    found = safetensors.torch.load_file(out / "model.safetensors")
    assert_same({name: t for name, t in found.items() if name.startswith(DRAFT_LAYER)}, draft)
    assert hf.AutoConfig.from_pretrained(out).num_nextn_predict_layers == 1


def test_convert_takes_draft_layers_that_the_source_lacks_out_of_the_config(tmp_path):
    save_with_draft_layer(tmp_path / "source")
    rewrite(tmp_path / "source", lambda found: {n: found[n] for n in found if DRAFT_LAYER not in n})
    out = convert(tmp_path / "source", tmp_path / "out")
    assert hf.AutoConfig.from_pretrained(out).num_nextn_predict_layers == 0


def test_convert_brings_other_files_along_but_no_other_weights(tmp_path):
    models.llama().save_pretrained(source := tmp_path / "source", max_shard_size="20KB")
    kept = ["modules.json", "normalizer.json", "README.md", "LICENSE", "modeling_own.py"]
    kept += ["1_Pooling/config.json", "2_Dense/model.safetensors", "3_Dense/pytorch_model.bin"]
    kept += ["additional_chat_templates/tools.jinja", "sparse_linear.pt", os.fsdecode(b"\xff.txt")]
    left = ["pytorch_model.bin", "tf_model.h5", "onnx/model.onnx", "optimizer.pt", ".git/HEAD"]
    left += ["checkpoint-5/model.safetensors", "original/params.json"]
    for number, name in enumerate(kept + left):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(str(number))
    out = convert(source, tmp_path / "out")
    kept += ["config.json", "generation_config.json"]
    own = {"model.safetensors", "model.safetensors.index.json", "weightsync.json"}
    assert {str(p.relative_to(out)) for p in out.rglob("*") if p.is_file()} == {*kept, *own}
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in kept)
    assert run("verify", source, out).returncode == 0


def test_a_folder_of_pickled_weights_is_converted_and_the_rest_say_so(tmp_path):
    model, source = models.llama(), tmp_path / "source"
    model.config.save_pretrained(source)
    torch.save(model.state_dict(), source / "pytorch_model.bin")
    assert_same(type(model).from_pretrained(convert(source, tmp_path / "out")), model)
    assert "weightsync convert" in run("verify", source).stderr
    for weights_only in (False, True):
        with pytest.raises(weightsync.CheckpointError, match="run `weightsync convert` on it"):
            weightsync.resume(source, model, weights_only=weights_only)


NARROW = ["float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"]


@hypothesis.settings(max_examples=8)
@hypothesis.given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 99))
def test_narrow_dtypes_pass_through_each_command(tmp_path_factory, shape, seed):
    torch.manual_seed(seed)
    folder = tmp_path_factory.mktemp("narrow")
    codes = torch.randint(128, (len(NARROW), *shape), dtype=torch.uint8)  # none of which is NaN
    tensors = {n: c.clone().view(getattr(torch, n)) for n, c in zip(NARROW, codes, strict=True)}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    out = convert(folder, folder / "out", dtype="bfloat16")
    assert_same(safetensors.torch.load_file(out / "model.safetensors"), tensors)
    engine = {n: torch.zeros(shape, dtype=torch.uint8).view(t.dtype) for n, t in tensors.items()}
    with weightsync.Receiver(engine, listen="127.0.0.1:0") as receiver:
        assert run("push", out, receiver.url).returncode == 0
        assert run("verify", folder, receiver.url).returncode == 0
    assert_same(engine, tensors)


@pytest.mark.parametrize("name", NARROW[:3])
def test_nan_in_a_narrow_dtype_is_refused(publish_to, tmp_path, name):
    weight = torch.tensor([1.0, torch.nan]).to(getattr(torch, name))
    model = {"w": torch.nn.Parameter(weight, requires_grad=False)}
    with pytest.raises(weightsync.NonFinite, match="NaN"):
        publish_to(model, checkpoints=tmp_path).save(1).wait()


def test_only_a_warm_start_takes_a_foreign_folder_and_it_checks_the_config(tmp_path):
    models.llama().save_pretrained(tmp_path)
    with pytest.raises(weightsync.CheckpointError, match=r"not a checkpoint.*weights_only=True"):
        weightsync.resume(tmp_path, models.llama(1))
    with pytest.raises(weightsync.Mismatch, match="rms_norm_eps"):
        weightsync.resume(tmp_path, models.llama(rms_norm_eps=0.1), weights_only=True)
    model = models.with_lora(models.llama(1), init_lora_weights=True)
    weightsync.resume(tmp_path, model, weights_only=True)
    assert_same(model.unload(), models.llama())


@pytest.mark.parametrize("saved_by", ["PEFT", "an export", "resume state"])
def test_the_adapter_default_loads_into_reference(publish_to, tmp_path, saved_by):
    source = models.with_lora(models.llama(), modules_to_save=["norm"], use_dora=True)
    models.perturb(source)
    if saved_by == "PEFT":
        source.save_pretrained(tmp_path)
    else:
        checkpoints = weightsync.Checkpoints(tmp_path, export="adapter")
        state = {} if saved_by == "resume state" else None
        publish_to(source, checkpoints=checkpoints).save(1, state=state).wait()
    expected, config = peft.get_peft_model_state_dict(source), source.peft_config["default"]

    alone = peft.get_peft_model(models.llama(), config, "reference")
    weightsync.resume(tmp_path, alone, weights_only="adapter")
    assert_same(peft.get_peft_model_state_dict(alone, adapter_name="reference"), expected)

    both = models.with_lora(models.llama(), r=5)
    both.add_adapter("reference", config)
    before = {name: each for name, each in frozen(both).items() if "reference" not in name}
    weightsync.resume(tmp_path, both, weights_only="adapter", adapters={"default": "reference"})
    assert_same(peft.get_peft_model_state_dict(both, adapter_name="reference"), expected)
    assert_same({name: both.state_dict()[name] for name in before}, before)
    for adapters, cause in [
        ({"default": "default"}, r"adapter\.default\.r is 5, and was saved as 3"),
        ({"default": "critic"}, "the model has no adapter named 'critic'"),
        ({"critic": "reference"}, "the checkpoint has no adapter named 'critic'"),
    ]:
        with pytest.raises(weightsync.Mismatch, match=cause):
            weightsync.resume(tmp_path, both, weights_only=True, adapters=adapters)
