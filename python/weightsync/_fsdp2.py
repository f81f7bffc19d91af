"""FSDP2 modules, and DTensors in general."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as ShardPlacement

from weightsync._errors import Error
from weightsync._tensors import Shard


def hidden_shards(unit: Any) -> Iterator[tuple[torch.nn.Module, str, torch.Tensor]]:
    """The shards of parameters that show their gathered copy now, as after a forward pass."""
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    for group in [state._fsdp_param_group] if groups is None else groups:
        for parameter in group.fsdp_params if group else ():
            if parameter.sharded_state.name == "SHARDED":
                continue
            info = parameter._module_info
            yield info.module, info.param_name, parameter.sharded_param
            for module, name in zip(info.shared_modules, info.shared_param_names, strict=True):
                yield module, name, parameter.sharded_param


def shard_of(tensor: DTensor, name: str) -> Shard:
    spec = tensor._spec
    mesh, shape = spec.mesh, spec.shape
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise Error(f"{name} is on a device mesh that leaves this rank out")
    axis, position, chunk = None, 0, 0
    for dim, placement in enumerate(spec.placements):
        ranks = mesh.size(dim)
        if ranks == 1 or placement.is_replicate():
            continue
        if type(placement) is not ShardPlacement or placement.dim != 0 or axis is not None:
            raise Error(
                f"{name} is placed as {spec.placements}. weightsync reads DTensors that are "
                "replicated, or sharded by rows over one mesh dimension"
            )
        axis, position = (mesh, dim), coordinate[dim]
        chunk = -(-shape[0] // ranks) * math.prod(shape[1:])
    return Shard(tensor._local_tensor, shape, id(tensor), axis, position, 0, chunk)
