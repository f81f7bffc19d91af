"""Describes which elements of a tensor a shard holds (its place), and reshards on loading."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from weightsync._model.sharding.dtensor import held_slices
from weightsync._model.tensors import Shard


class ShardPlace(NamedTuple):
    """The elements [first, first + count) in row-major order, unless there are splits."""

    shape: tuple[int, ...]
    first: int
    count: int  # type: ignore[assignment]
    splits: tuple[tuple[int, ...], ...] = ()  # each is (dimension, packs, parts, position)

    @property
    def is_whole(self) -> bool:
        return not self.splits and self.count == math.prod(self.shape)

    def may_overlap(self, other: "ShardPlace") -> bool:
        if self.splits or other.splits:
            return True
        end = min(self.first + self.count, other.first + other.count)
        return max(self.first, other.first) < end


def whole(shape: Sequence[int]) -> ShardPlace:
    return ShardPlace(tuple(shape), 0, math.prod(shape))


def place_of(shard: Shard) -> ShardPlace:
    shape, count = tuple(shard.shape), shard.local.numel()
    if shard.splits:
        splits = tuple((s.dim, s.packs, s.parts, s.position) for s in shard.splits)
        return ShardPlace(shape, 0, count, splits)
    first = max(shard.position * shard.chunk - shard.offset, 0) if count else 0
    return ShardPlace(shape, first, count)


def place_from(json: Any) -> ShardPlace:
    return ShardPlace(tuple(json[0]), json[1], json[2], tuple(map(tuple, json[3])))


def _grid(place: ShardPlace) -> tuple[torch.Tensor, ...]:
    """Returns the indices that the splits select."""
    indices = []
    for dim, extent in enumerate(place.shape):
        held = held_slices(
            extent, tuple(tuple(cut) for along, *cut in place.splits if along == dim)
        )
        indices.append(torch.cat([torch.arange(s.start, s.stop, device="cpu") for s in held]))
    return torch.meshgrid(*indices, indexing="ij")


def _as_bytes(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Views a tensor as bytes, because torch cannot index every dtype."""
    return tensor.reshape(-1).view(torch.uint8).view(*shape, tensor.itemsize)


def fill(
    target: torch.Tensor, place: ShardPlace, shards: Sequence[tuple[ShardPlace, torch.Tensor]]
) -> None:
    """Fills `target`, the shard at `place`, from saved shards that together cover that place.

    At most one whole tensor is allocated on the way.
    """
    if shards[0][0] == place:
        target.copy_(shards[0][1].reshape(target.shape))
    elif target.is_contiguous() and not place.splits and not any(p.splits for p, _ in shards):
        for (_, first, count, _), tensor in shards:
            begin, end = max(first, place.first), min(first + count, place.first + place.count)
            part = tensor.reshape(-1)[begin - first : end - first]
            target.view(-1)[begin - place.first : end - place.first].copy_(part)
    else:
        target.copy_(_part_of(_joined(shards), place).reshape(target.shape))


def _joined(shards: Sequence[tuple[ShardPlace, torch.Tensor]]) -> torch.Tensor:
    if shards[0][0].is_whole:
        return shards[0][1]
    joined = shards[0][1].new_empty(shards[0][0].shape)
    for place, tensor in shards:
        if place.splits:
            grid = _grid(place)
            _as_bytes(joined, place.shape)[grid] = _as_bytes(tensor, grid[0].shape)
        else:
            joined.view(-1)[place.first : place.first + place.count] = tensor.reshape(-1)
    return joined


def _part_of(tensor: torch.Tensor, place: ShardPlace) -> torch.Tensor:
    if place.splits:
        return _as_bytes(tensor, place.shape)[_grid(place)].view(tensor.dtype)
    return tensor.reshape(-1)[place.first : place.first + place.count]
