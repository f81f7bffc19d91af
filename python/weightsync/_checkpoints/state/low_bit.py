"""Saves and restores the moments of torchao's low-bit optimizers, such as AdamW8bit.

Each rank quantises its own shard of a moment in blocks, or leaves a small shard unquantised. So
each shard is saved as the tensors that it consists of. With the same sharding, they are restored
bit for bit. With another sharding, they are dequantised, resharded and quantised again.
"""

import functools
import hashlib
import json
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from weightsync._checkpoints.state import places
from weightsync._checkpoints.state.places import ShardPlace
from weightsync._checkpoints.state.stored import CheckpointReader, LoadedShards
from weightsync._errors import Mismatch

_PLAIN = "values"  # the only part of a shard that is not quantised


def is_low_bit(optimizer: Any) -> bool:
    of_torchao = any(cls.__module__.startswith("torchao.") for cls in type(optimizer).__mro__)
    return of_torchao and hasattr(optimizer, "_new_buffer")


def _local(moment: torch.Tensor) -> Any:
    return moment._local_tensor if isinstance(moment, DTensor) else moment


def _parts_of(shard: Any) -> dict[str, torch.Tensor]:
    if not hasattr(shard, "__tensor_flatten__"):
        return {_PLAIN: shard.detach()}
    return {name: getattr(shard, name) for name in shard.__tensor_flatten__()[0]}


def describe(
    name: str,
    moment: torch.Tensor,
    own: list[ShardPlace],
    pieces: list[tuple[str, ShardPlace, torch.Tensor]],
) -> dict[str, Any]:
    """Adds the shard's tensors to `pieces`, and returns its entry for rank-N.json.

    `own` has several places if the parameter is one of FSDP1's flat parameters.
    """
    shard = _local(moment)
    tag = hashlib.sha256(json.dumps(own).encode()).hexdigest()[:16]
    names = {part: f"{name}:{part}:{tag}" for part in _parts_of(shard)}
    pieces += [(names[part], places.whole(t.shape), t) for part, t in _parts_of(shard).items()]
    return {"parts": names, "places": own, "block": getattr(shard, "block_size", None)}


class MomentRestorer:
    """Restores one moment. The constructor requests shards, and `build` runs after loading."""

    def __init__(
        self,
        name: str,
        own: list[ShardPlace],
        is_flat: bool,
        saved: list[Any],
        stored: CheckpointReader,
    ) -> None:
        """`saved` has each rank's result of `describe`, with this rank's first."""
        self._own = own
        shards = {tuple(map(places.place_from, each["places"])): each for each in saved[::-1]}
        if tuple(own) in shards:
            shards = {tuple(own): shards[tuple(own)]}
        elif is_flat or any(len(each) > 1 for each in shards):
            raise Mismatch(
                f"{name} is quantised within one of FSDP1's flat parameters, so it fits only the "
                "ranks and the wrapping that it was saved with"
            )
        self._shards: list[tuple[tuple[ShardPlace, ...], int | None, dict[str, torch.Tensor]]] = []
        for where, entry in shards.items():
            if list(where) == own or (where[0].count and where[0].may_overlap(own[0])):
                parts: dict[str, torch.Tensor] = {}
                self._shards.append((where, entry["block"], parts))
                for part, key in entry["parts"].items():
                    whole = places.whole(stored.catalog[key].shape)
                    stored.request_shards(key, whole, _keeper(parts, part))

    def build(self, optimizer: Any, parameter: torch.Tensor, key: str) -> torch.Tensor:
        is_signed = key == "exp_avg"
        moment: torch.Tensor = optimizer._new_buffer(parameter, is_signed)
        shard = _local(moment)
        for where, block, parts in self._shards:
            if list(where) == self._own and block == getattr(shard, "block_size", None):
                _fill(shard, parts)
                return moment
        dense = torch.zeros(shard.shape)
        dequantise = functools.partial(_dequantised, optimizer, is_signed)
        pieces = [(where[0], dequantise(block, parts)) for where, block, parts in self._shards]
        if dense.numel():
            places.fill(dense, self._own[0], pieces)
            shard.copy_(dense.to(shard.device))
        return moment


def _keeper(parts: dict[str, torch.Tensor], part: str) -> Callable[[LoadedShards], None]:
    return lambda pieces: parts.__setitem__(part, pieces[0][1])


def _fill(shard: Any, parts: dict[str, torch.Tensor]) -> None:
    for name, tensor in _parts_of(shard).items():
        tensor.copy_(parts[name].reshape(tensor.shape))


def _dequantised(
    optimizer: Any, is_signed: bool, block: int | None, parts: dict[str, torch.Tensor]
) -> torch.Tensor:
    if block is None:
        return parts[_PLAIN].float()
    shard = optimizer._subclass_zeros(torch.empty(block * len(parts["scale"])), is_signed, block)
    _fill(shard, parts)
    dense: torch.Tensor = shard.dequantize().float()
    return dense
