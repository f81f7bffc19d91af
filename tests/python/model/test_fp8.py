"""FP8, against transformers' own quantiser and loaders."""

import functools
import types

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import architectures
import ranks
import weightsync
from reference import assert_same, bits
from wrappings import fsdp1, fsdp2

E4M3 = torch.float8_e4m3fn


def quantised(name, weight, scales="block"):
    """Edge blocks count as padded with zeros."""
    rows, columns = weight.shape[-2:]
    height, width = (128, 128) if scales == "block" else (1, columns)
    config = hf.FineGrainedFP8Config(weight_block_size=(height, width))
    padded = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    quantiser = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    codes, factors = quantiser.convert({name: padded}).values()
    suffix = "_scale_inv" if scales == "block" else "_scale"
    return {name: codes[..., :rows, :columns].contiguous(), name + suffix: factors}


def zeros(tensors):
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 400), st.integers(1, 700)),
    scales=st.sampled_from(["block", "channel"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    size=st.sampled_from([1e-20, 1.0, 1e20]),
)
def test_an_engine_with_scales_gets_the_bits_that_transformers_makes(shape, scales, dtype, size):
    torch.manual_seed(0)
    weight = (torch.randn(shape) * torch.randn(shape).mul(4).exp() * size).to(dtype).squeeze(0)
    weight[..., :128, :128] = 0
    expected = quantised("w", weight, scales)
    engine = zeros(expected)
    with (
        weightsync.Receiver(engine, listen=None) as receiver,
        weightsync.Publisher({"w": weight}, engines=receiver) as publisher,
    ):
        publisher.publish(1).wait()
    assert_same(engine, expected)


def test_codes_are_made_for_the_scale_as_it_is_rounded_and_tiny_weights_stay_finite(
    receive, publish_to
):
    weight = torch.randn(4, 300) * torch.tensor([[1e-42], [1e-3], [1], [1e30]])
    engine = {"w": torch.zeros(4, 300, dtype=E4M3), "w_scale": torch.zeros(4, 1).bfloat16()}
    publish_to({"w": weight}, receive(engine)).publish(1).wait()
    expected = (weight * (1 / engine["w_scale"].float())).clamp(-448, 448).to(E4M3)
    assert bits(engine["w"]).equal(bits(expected))
    largest = weight.abs().amax(1, keepdim=True)
    torch.testing.assert_close(engine["w_scale"].float() * 448, largest, rtol=2**-8, atol=1e-29)


def test_a_weight_and_its_scale_commit_together(swap, receive, publish_to):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False), torch.nn.Linear(256, 4))
    engine = torch.nn.Sequential(torch.nn.Module(), torch.nn.Linear(256, 4))
    for name, tensor in zeros(quantised("weight", model[0].weight.data)).items():
        engine[0].register_buffer(name, tensor)
    publisher = publish_to(model, receive(engine, swap=swap))
    for step in (1, 2):
        model[0].weight.data.mul_(3)
        publisher.publish(step).wait()
        expected = quantised("weight", model[0].weight.data)
        assert_same(engine[0], expected)
    model[0].weight.data.mul_(3)[200, 200] = torch.inf
    with pytest.raises(weightsync.NonFinite, match=r"0\.weight holds infinity"):
        publisher.publish(3)
    assert_same(engine[0], expected)


@pytest.mark.parametrize(
    ("beside", "cause"),
    [
        ({}, "quantised if the engine has scales beside them"),
        ({"w_scale_inv": torch.zeros(4, 4)}, "blocks of 128 by 128 or for rows"),
        ({"w_scale_inv": torch.zeros(2, 2).half()}, "must be F32 or BF16"),
    ],
)
def test_other_kinds_of_fp8_are_refused(beside, cause, receive):
    url = receive({"w": torch.zeros(256, 256, dtype=E4M3)} | beside).url
    with pytest.raises(weightsync.Mismatch, match=cause):
        weightsync.Publisher({"w": torch.ones(256, 256)}, engines=url)


def wide(kind, seed=0):
    torch.manual_seed(seed)
    sizes = architectures.TEXT | {"hidden_size": 256, "intermediate_size": 384}
    sizes |= {"initializer_range": 0.05, "num_hidden_layers": 1}
    if kind == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)).eval()
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    return hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sizes, **experts)).eval()


def in_fp8(dense, scales="block"):
    expected = dict(dense)
    for name, weight in dense.items():
        if name.endswith("_proj.weight"):
            expected |= quantised(name, weight, scales)
    return expected


@pytest.mark.parametrize(
    ("kind", "scales"), [("llama", "block"), ("llama", "channel"), ("moe", "block")]
)
def test_a_checkpoint_in_fp8_is_loaded_by_transformers(kind, scales, publish_to, tmp_path):
    model, dtype = wide(kind), weightsync.Fp8(scales)
    expected = in_fp8(architectures.as_saved(model), scales)
    assert_same(dict(weightsync.full_tensors(model, dtype=dtype)), expected)
    folder = weightsync.Checkpoints(tmp_path, dtype=dtype)
    saved = publish_to(model, checkpoints=folder).save(1).wait().checkpoint
    found = architectures.logits_of(type(model).from_pretrained(saved), "llama")
    logits = architectures.logits_of(model, "llama")
    assert 0 < (found - logits).norm() < 0.15 * logits.norm()


def test_transformers_fp8_modules_take_what_a_cold_load_gives(
    receive, publish_to, tmp_path, monkeypatch
):
    # With no GPU it would dequantise. Its FP8 modules hold their weights here, but cannot run.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model = wide("moe")
    first = publish_to(wide("moe", seed=1), dtype=E4M3, checkpoints=tmp_path / "a").save(0).wait()
    engine = type(model).from_pretrained(first.checkpoint)
    assert engine.model.layers[0].mlp.experts.down_proj.dtype == E4M3
    receiver = receive(engine)
    publisher = publish_to(model, receiver, dtype=E4M3, checkpoints=tmp_path / "b")
    saved = publisher.publish(1, save=True).wait()
    assert_same(engine, type(model).from_pretrained(saved.checkpoint))

    dense = weightsync.Checkpoints(tmp_path / "c", dtype=torch.float32)
    saved = publish_to(model, receiver, checkpoints=dense).publish(2, save=True).wait()
    assert_same(type(model).from_pretrained(saved.checkpoint), model)


def test_a_model_that_was_dequantised_as_it_loaded_is_stored_dense(publish_to, tmp_path):
    saved = publish_to(wide("moe"), dtype=E4M3, checkpoints=tmp_path).save(0).wait().checkpoint
    model = hf.Qwen3MoeForCausalLM.from_pretrained(saved)
    saved = publish_to(model, checkpoints=tmp_path / "dense").save(1).wait().checkpoint
    assert dict(weightsync.full_tensors(model)).keys() == architectures.as_saved(wide("moe")).keys()
    assert_same(hf.Qwen3MoeForCausalLM.from_pretrained(saved), model)


@pytest.mark.parametrize("scales", ["block", "channel"])
@pytest.mark.parametrize("name", ["llava", "mixtral", "gpt_oss"])
def test_what_stays_dense_is_listed_as_the_loader_names_it(name, scales, publish_to, tmp_path):
    model = architectures.build(name)
    publisher = publish_to(model, checkpoints=tmp_path, dtype=weightsync.Fp8(scales))
    saved = publisher.save(1).wait().checkpoint
    found, notes = type(model).from_pretrained(saved, output_loading_info=True)
    assert not any(notes.values())
    logits = architectures.logits_of(model, name)
    assert (architectures.logits_of(found, name) - logits).norm() < 0.3 * logits.norm()


def test_ragged_blocks_are_left_out_or_warned_of(receive, publish_to, tmp_path):
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**architectures.TEXT | {"intermediate_size": 192}))
    whole = dict(weightsync.full_tensors(model, dtype=E4M3))
    assert whole["model.layers.0.mlp.up_proj.weight"].dtype == torch.float32
    engine = receive(zeros(in_fp8(model.state_dict())))
    with pytest.warns(RuntimeWarning, match=r"is \[192, 16\], and with no GPU"):
        publish_to(model, engine, dtype=E4M3, checkpoints=tmp_path).publish(1, save=True).wait()
    with pytest.raises(weightsync.Error, match="This model has none"):
        publish_to(model.state_dict(), checkpoints=weightsync.Checkpoints(tmp_path, dtype=E4M3))


def check_straddling(wrap, scales, transport, folder):
    options = {"target_modules": ["q_proj", "o_proj"], "use_dora": True}
    model = peft.get_peft_model(wide("moe"), peft.LoraConfig(**options, init_lora_weights=False))
    model = wrap(model)
    expected = in_fp8(dict(weightsync.full_tensors(model)), scales)
    assert_same(dict(weightsync.full_tensors(model, dtype=weightsync.Fp8(scales))), expected)
    engine = zeros(expected)
    with (
        ranks.engine_on_rank_0(engine) as url,
        weightsync.Publisher(model, engines=url, transport=transport) as publisher,
    ):
        publisher.publish(1).wait()
    if dist.get_rank() == 0:
        assert_same(engine, expected)
        assert all(bits(tensor).any() for tensor in engine.values())


CASES = {
    f"fp8-{wrap.__name__}-{scales}": functools.partial(check_straddling, wrap, scales, transport)
    for wrap, transport in ((fsdp1, "shm"), (fsdp2, "tcp"))
    for scales in ("block", "channel")
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_blocks_that_straddle_ranks(case):
    ranks.assert_passes(__name__, 3, case)
