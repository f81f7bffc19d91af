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
    # Each is (dimension, packs, parts, position), or for a box (dimension, start, length).
    splits: tuple[tuple[int, ...], ...] = ()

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
    if isinstance(shard.start, tuple) and count:
        box = enumerate(zip(shard.start, shard.local.shape, strict=True))
        cuts = tuple((dim, start, length) for dim, (start, length) in box if length != shape[dim])
        if any(dim > 0 for dim, *_ in cuts):
            return ShardPlace(shape, 0, count, cuts)
        return ShardPlace(shape, cuts[0][1] * math.prod(shape[1:]) if cuts else 0, count)
    if isinstance(shard.start, int) and count:
        return ShardPlace(shape, shard.start, count)
    if shard.splits:
        splits = tuple((s.dim, s.packs, s.parts, s.position) for s in shard.splits)
        return ShardPlace(shape, 0, count, splits)
    first = max(shard.position * shard.chunk - shard.offset, 0) if count else 0
    return ShardPlace(shape, first, count)


def place_from(json: Any) -> ShardPlace:
    return ShardPlace(tuple(json[0]), json[1], json[2], tuple(map(tuple, json[3])))


def _slices(place: ShardPlace, dim: int) -> list[slice]:
    """Returns the indices of one dimension that the splits select."""
    cuts = tuple(tuple(cut) for along, *cut in place.splits if along == dim)
    if cuts and len(cuts[0]) == 2:
        return [slice(cuts[0][0], sum(cuts[0]))]
    return held_slices(place.shape[dim], cuts)


def rows_of(place: ShardPlace) -> range:
    """Returns the indices of the first dimension that a shard spans. It must not be empty."""
    if place.splits:
        held = _slices(place, 0)
        return range(held[0].start, held[-1].stop)
    row = math.prod(place.shape[1:])
    return range(place.first // row, -(-(place.first + place.count) // row))


def _grid(place: ShardPlace) -> tuple[torch.Tensor, ...]:
    indices = [
        torch.cat([torch.arange(s.start, s.stop, device="cpu") for s in _slices(place, dim)])
        for dim in range(len(place.shape))
    ]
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
