"""Expected values, from torch, PEFT and the documented formats alone."""

import copy
import json

import safetensors.torch
import torch
from peft.tuners import lora

# The dtypes of safetensors that torch can convert values to, which are all but F4 and F6.
CONVERTIBLE = {
    name: getattr(torch, name)
    for names in (
        "float32 bfloat16 float16 float64 complex64 bool",
        "uint8 int8 uint16 int16 uint32 int32 uint64 int64",
        "float8_e4m3fn float8_e5m2 float8_e8m0fnu float8_e4m3fnuz float8_e5m2fnuz",
    )
    for name in names.split()
}


def fma(a, b, c):
    """fp32 a * b + c with one rounding: the fp64 sum is rounded to odd, which makes that exact."""
    product, c = a.double() * b.double(), c.double()
    total = product + c
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c)
    nudge = (error != 0) & total.isfinite() & (total.view(torch.int64) & 1 == 0)
    return torch.where(nudge, torch.nextafter(total, error * torch.inf), total).float()


def merged(weight, left, right, scale):
    """The documented arithmetic: an FMA chain over ascending k, then one FMA with the weight."""
    chain = torch.zeros(weight.shape)
    for k in range(right.shape[0]):
        chain = fma(left[:, k, None].float(), right[None, k].float(), chain)
    return fma(torch.tensor(scale, dtype=torch.float32), chain, weight.float())


def cast(state, dtype):
    return {name: t.to(dtype) if t.is_floating_point() else t.clone() for name, t in state.items()}


@torch.no_grad()
def weights_of(model, dtype):
    """What an engine in `dtype` must hold, given an unwrapped model or PEFT model."""
    if not hasattr(model, "merge_and_unload"):
        return cast(model.state_dict(), dtype)
    exact = {}
    for name, layer in model.get_base_model().named_modules():
        if not isinstance(layer, lora.LoraLayer):
            continue
        (adapter,) = layer.active_adapters
        if isinstance(layer, lora.Embedding):
            left, right = layer.lora_embedding_A[adapter].T, layer.lora_embedding_B[adapter].T
        else:
            a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
            left, right = (a.T, b.T) if layer.fan_in_fan_out else (b, a)
        weight = layer.base_layer.weight
        exact[f"{name}.weight"] = merged(weight, left, right, layer.scaling[adapter])
    by_peft = copy.deepcopy(model).float().merge_and_unload().state_dict()
    for name, value in exact.items():
        torch.testing.assert_close(value, by_peft[name], rtol=1e-5, atol=1e-6)
    return cast(by_peft | exact, dtype)


def bits(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def assert_same(found, expected):
    """Bit for bit. Either may be a module."""
    found, expected = (x if isinstance(x, dict) else x.state_dict() for x in (found, expected))
    assert sorted(found) == sorted(expected)
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        assert torch.equal(bits(found[name]), bits(value)), name


def frozen(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def _split_mix(n):
    z = (n + 1) * 0x9E3779B97F4A7C15 % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def _signed_16(value):
    return (value + 2**15) % 2**16 - 2**15


_KEYS = torch.tensor([_signed_16(_split_mix(n) | 1) for n in range(4096)]).view(4, 1024)


def fold(*items):
    a = b = 0
    for item in items:
        for number in [len(item.encode()), *item.encode()] if isinstance(item, str) else [item]:
            a = (_split_mix(a ^ number) + b) % 2**64
            b = _split_mix(b ^ a)
    return f"{a:016x}{b:016x}"


def digest(tensor):
    """Follows docs/formats.md, and shares no code with the kernels."""
    dtype = json.loads(
        safetensors.torch.save({"t": tensor.contiguous()})[8:].split(b"}}")[0] + b"}}"
    )
    words = bits(tensor) if tensor.itemsize == 1 else bits(tensor).view(torch.int16)
    lanes = [0] * 4
    for b, block in enumerate(words.long().split(1024)):
        for j in range(4):
            inner = int((_KEYS[j, : len(block)] * block).sum())
            lanes[j] = (lanes[j] + (_split_mix(4096 + 4 * b + j) | 1) * inner) % 2**32
    return fold(*lanes, dtype["t"]["dtype"], tensor.dim(), *tensor.shape)
