"""Reads this rank's shard of a DTensor."""

import functools
import math
from typing import Any

from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as ShardPlacement

from weightsync import _native
from weightsync._errors import Error
from weightsync._model.tensors import Shard, Split, without_float8_wrapper


def splits_of(tensor: DTensor, name: str) -> list[Split]:
    spec = tensor._spec
    mesh = spec.mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise Error(f"{name} is on a device mesh that leaves this rank out")
    splits = []
    placement: Any
    for axis, placement in enumerate(spec.placements):
        ranks = mesh.size(axis)
        if ranks == 1 or placement.is_replicate():
            continue
        if type(placement) is not ShardPlacement and type(placement).__name__ != "_StridedShard":
            raise Error(
                f"{name} is placed as {spec.placements}. weightsync reads DTensors that are "
                "replicated or sharded"
            )
        packs = int(getattr(placement, "split_factor", 1))
        splits.append(
            Split((mesh, axis), coordinate[axis], placement.dim % len(spec.shape), packs, ranks)
        )
    return splits


@functools.lru_cache(maxsize=4096)
def held_slices(size: int, cuts: tuple[tuple[int, ...], ...]) -> list[slice]:
    """Returns the indices of one dimension that a rank holds. A cut is (packs, parts, position)."""
    splits = [_native.Split(axis, 0, packs, parts) for axis, (packs, parts, _) in enumerate(cuts)]
    return _native.held_slices(size, splits, [position for *_, position in cuts])


def shard_of(tensor: DTensor, name: str) -> Shard:
    splits, shape = splits_of(tensor, name), tensor._spec.shape
    held = without_float8_wrapper(tensor._local_tensor), shape, id(tensor)
    if len(splits) == 1 and splits[0].dim == 0 and splits[0].packs == 1:
        axis, position, _, _, ranks = splits[0]
        chunk = -(-shape[0] // ranks) * math.prod(shape[1:])
        return Shard(*held, axis, position, 0, chunk, (), tensor.requires_grad)
    return Shard(*held, splits=tuple(splits), is_trained=tensor.requires_grad)
