"""Tensors that a model keeps in fp32 stay so, and a checkpoint is in FP8 only if that is asked."""

import functools
import os

import pytest
import safetensors.torch
import torch
import transformers as hf

import architectures
import models
import weightsync
from architectures import as_saved, logits_of
from reference import assert_same

BF16 = torch.bfloat16


def mamba():
    return hf.MambaForCausalLM(hf.MambaConfig(vocab_size=67, hidden_size=16, num_hidden_layers=1))


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Loads an fp32 checkpoint of that architecture, as from_pretrained does for a dtype."""

    @functools.cache
    def saved(name):
        folder = tmp_path_factory.mktemp(name)
        model = mamba() if name == "mamba" else architectures.build(name)
        for tensor in model.state_dict().values():
            tensor.add_(torch.randn_like(tensor) * 0.1)
        model.save_pretrained(folder)
        return type(model), folder

    def load(name, dtype):
        cls, folder = saved(name)
        return cls.from_pretrained(folder, dtype=dtype)

    return load


def tensors_in(checkpoint):
    return safetensors.torch.load_file(checkpoint / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("deepseek_v3", BF16),
        ("deepseek_v3", torch.float16),
        ("t5", BF16),
        ("t5", torch.float16),
        ("mamba", BF16),
    ],
)
def test_a_dtype_leaves_in_fp32_what_from_pretrained_does(name, dtype, load, publish_to, tmp_path):
    half = load(name, dtype)
    for model in (load(name, torch.float32), half):
        whole = dict(weightsync.full_tensors(model, dtype=dtype))
        assert_same(whole, as_saved(half, ties=whole))
    checkpoints = weightsync.Checkpoints(tmp_path, dtype=dtype)
    saved = publish_to(load(name, torch.float32), checkpoints=checkpoints).save(1).wait()
    assert_same(tensors_in(saved.checkpoint), as_saved(half))


def test_a_dict_keeps_the_few_tensors_that_it_has_in_fp32(load):
    tensors = load("deepseek_v3", BF16).state_dict()
    assert {each.dtype for each in tensors.values()} == {BF16, torch.float32}
    assert_same(dict(weightsync.full_tensors(tensors, dtype=BF16)), tensors)


def test_a_client_gets_the_router_in_fp32(load, stack):
    class Client(dict):
        update_named_param = dict.__setitem__

    client, model = Client(), load("deepseek_v3", torch.float32)
    publisher = stack.enter_context(weightsync.Publisher(model, engines=[client], dtype="bfloat16"))
    publisher.publish(1).wait()
    assert_same(dict(client), as_saved(load("deepseek_v3", BF16)))


@pytest.mark.parametrize("as_given", [lambda model: model, torch.nn.Module.state_dict])
def test_an_engine_in_the_dtype_keeps_its_router(as_given, load, receive, publish_to):
    engine = load("deepseek_v3", BF16)
    expected = logits_of(engine, "deepseek_v3")
    models.perturb(engine)
    model = as_given(load("deepseek_v3", torch.float32))
    publish_to(model, receive(engine), dtype=BF16).publish(1).wait()
    assert logits_of(engine, "deepseek_v3").equal(expected)


def test_a_checkpoint_keeps_the_router_that_its_engine_rounds(load, receive, publish_to, tmp_path):
    model, engine = load("deepseek_v3", torch.float32), load("deepseek_v3", BF16).to(BF16)
    report = publish_to(model, receive(engine), checkpoints=tmp_path).publish(1, save=True).wait()
    assert_same(tensors_in(report.checkpoint), as_saved(load("deepseek_v3", BF16)))


def test_the_plugin_takes_in_fp32_the_router_of_an_fp32_checkpoint(load):
    folder = os.fsencode(load("deepseek_v3", torch.float32).name_or_path)
    slots = weightsync._native.StartingPoint(folder, "BF16", 2, False, True).manifest()
    saved = as_saved(load("deepseek_v3", BF16))
    expected = {name for name, tensor in saved.items() if tensor.dtype is torch.float32}
    assert {slot.name for slot in slots if slot.dtype == "F32"} == expected


def test_an_fp8_engine_leaves_the_checkpoint_dense(receive, publish_to, tmp_path):
    model = models.llama().to(BF16)
    engine = dict(weightsync.full_tensors(models.llama(1).to(BF16), dtype=weightsync.Fp8()))
    report = publish_to(model, receive(engine), checkpoints=tmp_path).publish(1, save=True).wait()
    assert_same(engine, dict(weightsync.full_tensors(model, dtype=weightsync.Fp8())))
    assert_same(tensors_in(report.checkpoint), as_saved(model))
    resumed = models.llama(2).to(BF16)
    weightsync.resume(tmp_path, resumed, weights_only=True)
    assert_same(resumed.state_dict(), model.state_dict())


def test_the_fp8_that_a_client_needs_leaves_the_checkpoint_dense(stack, tmp_path):
    class Client(dict):
        update_named_param = dict.__setitem__

    client, model = Client(), models.llama().to(BF16)
    options = {"engines": [client], "dtype": weightsync.Fp8(), "checkpoints": tmp_path}
    publisher = stack.enter_context(weightsync.Publisher(model, **options))
    assert_same(tensors_in(publisher.publish(1, save=True).wait().checkpoint), as_saved(model))
    assert client["model.layers.0.mlp.up_proj.weight"].dtype is torch.float8_e4m3fn


@pytest.mark.parametrize("name", ["bfloat16", "torch.bfloat16", "bf16", "BF16"])
def test_a_dtype_may_be_given_by_its_name(name):
    assert {t.dtype for _, t in weightsync.full_tensors(models.llama(), dtype=name)} == {BF16}


@pytest.mark.parametrize("name", ["int8", "bfloat", "nn", ""])
def test_a_name_of_no_such_dtype_is_refused(name):
    with pytest.raises(weightsync.Error, match="dtype must be"):
        weightsync.full_tensors(models.llama(), dtype=name)


def test_a_conflict_of_dtypes_names_the_engine_first(receive, publish_to):
    receiver = receive(models.llama(1))
    with pytest.raises(weightsync.Mismatch) as refusal:
        publish_to(models.llama(), receiver, dtype=BF16)
    assert str(refusal.value).startswith(
        f"cannot publish to {receiver.url}: it holds model.embed_tokens.weight in F32, but the "
        "dtype option asks for BF16."
    )
