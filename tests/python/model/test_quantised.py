"""Bases that bitsandbytes has quantised, against its own dequantising and forward pass."""

import functools
import json
import warnings
from pathlib import Path
from unittest import mock

import bitsandbytes as bnb
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import ranks
import weightsync
from architectures import assert_computes, build, logits_of
from reference import assert_same, merged
from weightsync._engine.slots import Slots
from wrappings import fsdp1, fsdp2

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def plainly_dequantised(codes, absmax, blocksize, quant_type, shape, dtype):
    table = bnb.backends.utils._get_4bit_code(quant_type, codes.device)
    generic = bnb.backends.default.ops._dequantize_4bit_compute.__wrapped__
    return generic(codes.view(torch.uint8).reshape(-1), absmax, table, blocksize, shape, dtype)


# bitsandbytes' AVX-512 kernel misreads rows that are not whole blocks, so its generic one is used.
OVERRIDE = torch.library.Library("bitsandbytes", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    OVERRIDE.impl("dequantize_4bit", plainly_dequantised, "CPU", allow_override=True)


def four_bits(weight, **options):
    layer = bnb.nn.Linear4bit(*weight.shape[::-1], bias=False)
    layer.weight = bnb.nn.Params4bit(weight, module=layer, **options)
    return layer.to("cpu")


def dequantised(layer):
    if isinstance(layer, bnb.nn.Linear4bit):
        return bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    largest = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
    return bnb.functional.int8_vectorwise_dequant(layer.weight.data, largest)


@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(1, 40).map(lambda n: 8 * n), st.integers(2, 300)),
    dtype=st.sampled_from(FLOATS),
    quant_type=st.sampled_from(["nf4", "fp4"]),
    compress_statistics=st.booleans(),
    blocksize=st.sampled_from([64, 128, 4096]),
    quant_storage=st.sampled_from([torch.uint8, *FLOATS]),
)
def test_four_bits_have_the_values_that_bitsandbytes_gives(shape, dtype, **options):
    torch.manual_seed(0)
    layer = four_bits(torch.randn(shape).to(dtype), **options)
    found = dict(weightsync.full_tensors(layer))["weight"]
    torch.testing.assert_close(found, dequantised(layer), rtol=0, atol=0)  # FP4 has two zeros


def test_codes_that_were_reordered_for_the_cpu_are_read_and_left_so():
    layer = four_bits(torch.randn(64, 128, dtype=torch.bfloat16), quant_type="nf4")
    expected = dequantised(layer)
    weight = layer.weight
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    codes = weight.data.clone()
    found = dict(weightsync.full_tensors(layer))["weight"]
    torch.testing.assert_close(found, expected, rtol=2**-6, atol=0)  # its absmax is now bf16
    assert weight.quant_state.packing_format_for_cpu
    assert weight.data.equal(codes)


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
BASES = {
    "nf4": NF4 | {"bnb_4bit_quant_storage": torch.float32},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
    "nf4_as_bf16": NF4 | {"bnb_4bit_quant_storage": torch.bfloat16},
}


def qlora(base, folder, architecture="llama", dtype=torch.float32, **options):
    dense = build(architecture)
    if not dist.is_initialized() or dist.get_rank() == 0:
        dense.save_pretrained(folder / "base")
    if dist.is_initialized():
        dist.barrier()
    quantisation = hf.BitsAndBytesConfig(**BASES[base])
    model = type(dense).from_pretrained(
        folder / "base", quantization_config=quantisation, dtype=dtype, device_map="cpu"
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # which computes in bf16
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj", "c_attn"], **options)
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = (parameter + torch.randn_like(parameter) * 0.1).to(dtype)
    return model.eval()


def dense_weights(model):
    expected = {}
    for name, layer in model.get_base_model().named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            factors = layer.lora_B.default.weight, layer.lora_A.default.weight
            weight = dequantised(layer.base_layer)
            expected[f"{name}.weight"] = merged(weight, *factors, layer.scaling["default"])
        elif isinstance(layer, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt) and "base_" not in name:
            expected[f"{name}.weight"] = dequantised(layer).float()
    assert len(expected) == 14
    return expected


def assert_has(engine, expected):
    assert_same({name: engine.state_dict()[name] for name in expected}, expected)


@pytest.mark.parametrize(
    ("base", "architecture", "options"),
    [("nf4", "llama", {"use_dora": True}), ("fp4", "llama", {"lora_bias": True})]
    + [("nf4", name, {}) for name in ("mixtral", "llava", "gpt2")],
)
def test_the_engine_and_the_checkpoint_compute_what_qlora_does(
    base, architecture, options, receive, publish_to, tmp_path
):
    model, engine = qlora(base, tmp_path, architecture, **options), build(architecture, seed=1)
    report = publish_to(model, receive(engine), checkpoints=tmp_path).publish(1, save=True).wait()
    assert "quantization_config" not in json.loads(
        Path(report.checkpoint, "config.json").read_text()
    )
    for found in (engine, type(engine).from_pretrained(report.checkpoint)):
        assert_computes(found, architecture, logits_of(model, architecture))


def test_eight_bits_are_read_before_and_after_a_forward_pass(receive, publish_to, tmp_path):
    model, engine = qlora("int8", tmp_path), build("llama", seed=1)
    publisher = publish_to(model, receive(engine))
    publisher.publish(1).wait()
    assert_has(engine, dense_weights(model))
    logits = logits_of(model, "llama")  # which quantises the activations too
    publisher.publish(2).wait()
    assert_has(engine, dense_weights(model))
    torch.testing.assert_close(logits_of(engine, "llama"), logits, rtol=0, atol=0.1)


def test_eight_bits_take_the_dtype_of_the_rest(tmp_path):
    model = qlora("int8", tmp_path, dtype=torch.bfloat16)
    assert {tensor.dtype for _, tensor in weightsync.full_tensors(model)} == {torch.bfloat16}


def test_an_adapter_alone_goes_to_an_engine_with_the_same_codes(receive, publish_to, tmp_path):
    model, engine = (qlora("nf4", tmp_path, dtype=torch.bfloat16) for _ in range(2))
    with pytest.raises(weightsync.Mismatch, match="quantised in the trainer but not in the engine"):
        publish_to(
            model,
            receive(peft.get_peft_model(build("llama"), model.peft_config["default"])),
            merge=False,
        )
    engine.base_model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.data.zero_()
    publisher = publish_to(model, receive(engine), merge=False)
    publisher.publish(1).wait()
    assert_computes(engine, "llama", logits_of(model, "llama"))
    publisher.publish(2).wait()  # the forward passes have cast the biases
    with mock.patch.object(
        Slots, "_walk_to_slots", autospec=True, side_effect=Slots._walk_to_slots
    ) as walk:
        publisher.publish(2).wait()
    assert {is_paused for (_, is_paused), _ in walk.call_args_list} == {False}
    engine.base_model.model.model.layers[1].mlp.up_proj.weight.quant_state.absmax[0] ^= 1
    with pytest.raises(weightsync.Mismatch, match=r"up_proj\.weight\.absmax differs"):
        publisher.publish(3).wait()


def test_codes_are_never_taken_for_values(receive, tmp_path):
    model = qlora("nf4_as_bf16", tmp_path).unload()
    with pytest.raises(weightsync.Error, match="belongs to a quantised weight"):
        weightsync.Publisher(model.state_dict())
    with pytest.raises(weightsync.Error, match="quantised by bitsandbytes in the engine"):
        receive(model)
    layer = model.model.layers[0].mlp.up_proj
    layer.weight.data = layer.weight.data.float()
    with pytest.raises(weightsync.Error, match=r"up_proj\.weight does not fit its quant_state"):
        weightsync.Publisher(model)
    layer.quant_state = layer.weight.quant_state = None
    with pytest.raises(weightsync.Error, match="has lost its quant_state"):
        weightsync.Publisher(model)


def check_sharded(wrap, folder):
    model = qlora("nf4_as_bf16", folder, dtype=torch.bfloat16)
    expected, engine = dense_weights(model), build("llama", seed=1)
    with ranks.engine_on_rank_0(engine) as url, weightsync.Publisher(wrap(model), engines=url) as p:
        p.publish(1).wait()
    if dist.get_rank() == 0:
        assert_has(engine, expected)


WRAPS = {"fsdp1": fsdp1, "flat": functools.partial(fsdp1, use_orig_params=False), "fsdp2": fsdp2}
CASES = {f"qlora-{name}": functools.partial(check_sharded, wrap) for name, wrap in WRAPS.items()}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_codes_that_are_stored_as_bf16_and_sharded(case):
    ranks.assert_passes(__name__, 3, case)
