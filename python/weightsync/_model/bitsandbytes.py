"""Reads bitsandbytes' quantised weights: their codes, and the scales that dequantise them."""

import copy
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from weightsync._errors import Error
from weightsync._model.sharding import dtensor
from weightsync._model.tensors import Shard


class Quantised(NamedTuple):
    """A quantised weight. The fields are those of Unpacking in kernels/unpacking.h."""

    codes: Shard  # viewed as bytes, whatever their storage dtype
    shape: Sequence[int]
    dtype: torch.dtype
    block: int
    absmax: torch.Tensor
    table: torch.Tensor | None = None
    nested_block: int = 0
    nested: tuple[torch.Tensor, ...] = ()  # double quantisation's table, absmax and offset

    def as_stored(self, name: str) -> Iterator[tuple[str, Shard | torch.Tensor]]:
        yield name, self.codes
        yield f"{name}.absmax", self.absmax
        if self.table is not None:
            yield f"{name}.quant_map", self.table
        for key, tensor in zip(("quant_map", "absmax", "offset"), self.nested, strict=False):
            yield f"{name}.nested_{key}", tensor


def weight_of(layer: Any, weight: Shard | torch.Tensor, name: str) -> Quantised | Shard:
    """Returns the layer's weight: a Quantised, or a plain Shard if it is not quantised yet."""
    held = _as_shard(weight, name)
    own = layer.__dict__
    if (state := getattr(weight, "quant_state", None) or own.get("quant_state")) is not None:
        return _of_4_bits(held, state, name)
    if held.local.dtype is torch.int8:
        largest = getattr(weight, "SCB", None)
        largest = getattr(own.get("state"), "SCB", None) if largest is None else largest
        if largest is None or len(held.shape) != 2 or largest.numel() != held.shape[0]:
            raise Error(f"{name} is quantised to 8 bits, but its layer lacks its scales (SCB)")
        codes = _as_bytes(held, name)
        return Quantised(codes, held.shape, torch.float32, held.shape[1], largest.float())
    if held.shape[-1] != own.get("in_features", own.get("embedding_dim")):
        raise Error(f"{name} is quantised, but its layer has lost its quant_state")
    return held


def addresses_of(layer: Any) -> list[int]:
    """Returns where the layer's codes and scales are, for a fingerprint."""
    weight, own = layer._parameters.get("weight"), layer.__dict__
    state = getattr(weight, "quant_state", None) or own.get("quant_state")
    owners = weight, own.get("state"), state, getattr(state, "state2", None)
    scales = [getattr(each, key, None) for each in owners for key in ("SCB", "absmax", "code")]
    held = weight, *scales, getattr(state, "offset", None)
    return [each.data_ptr() if isinstance(each, torch.Tensor) else 0 for each in held]


def _as_shard(weight: Shard | torch.Tensor, name: str) -> Shard:
    if isinstance(weight, DTensor):
        weight = dtensor.shard_of(weight, name)
    if not isinstance(weight, Shard):
        weight = Shard(weight, weight.shape, id(weight), is_trained=weight.requires_grad)
    return weight._replace(local=weight.local.data.as_subclass(torch.Tensor))


def _as_bytes(held: Shard, name: str) -> Shard:
    if held.splits:
        raise Error(f"{name} is quantised and tensor parallel, which weightsync cannot read")
    size = held.local.dtype.itemsize
    return held._replace(
        local=held.local.reshape(-1).view(torch.uint8),
        shape=(math.prod(held.shape) * size,),
        offset=held.offset * size,
        chunk=held.chunk * size,
    )


def _of_4_bits(held: Shard, state: Any, name: str) -> Quantised:
    if getattr(state, "packing_format_for_cpu", False):
        held, state = _as_before_repacking(held, state)
    codes, count = _as_bytes(held, name), math.prod(state.shape)
    blocks = -(-count // state.blocksize)
    fits = codes.shape[0] == -(-count // 2) and state.absmax.numel() == blocks
    found = Quantised(codes, state.shape, state.dtype, state.blocksize, state.absmax)
    if state.nested:
        inner = state.state2
        offset = torch.as_tensor(state.offset, device=inner.absmax.device)
        nested = tuple(tensor.float() for tensor in (inner.code, inner.absmax, offset))
        sizes = [256, -(-blocks // inner.blocksize), 1]
        fits = fits and state.absmax.dtype is torch.uint8 and [t.numel() for t in nested] == sizes
        found = found._replace(nested_block=inner.blocksize, nested=nested)
    else:
        found = found._replace(absmax=state.absmax.float())
    if not fits or state.code.numel() != 16:
        raise Error(f"{name} does not fit its quant_state. Was it cast after it was quantised?")
    return found._replace(table=state.code.float())


def _as_before_repacking(held: Shard, state: Any) -> tuple[Shard, Any]:
    """Undoes, on copies, the reordering of codes that an eval forward pass does on some CPUs."""
    plain = copy.copy(state)
    plain.original_nested = False  # True would quantise the absmax again
    undo = sys.modules["bitsandbytes.functional"]._convert_weight_packed_for_cpu_inverse
    codes, plain = undo(held.local, plain)
    plain.absmax, plain.dtype = state.absmax.T.reshape(-1), state.dtype
    return held._replace(local=codes, shape=codes.shape), plain
