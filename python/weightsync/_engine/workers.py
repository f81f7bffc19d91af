"""Which processes make up an engine."""

import dataclasses
import secrets
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from weightsync._errors import Error, seconds
from weightsync._group import TorchGroup


@dataclasses.dataclass(frozen=True)
class Workers:
    """A receiver's rank among an engine's workers, for engines that have no process group."""

    rank: int
    count: int
    _: dataclasses.KW_ONLY
    name: str = ""
    """The name by which the workers find each other. By default, their `listen` address."""
    timeout: float = 60
    """How many seconds the workers wait for each other."""

    def __post_init__(self) -> None:
        if not all(type(n) is int and 0 <= n < 2**31 for n in (self.rank, self.count)):
            raise Error(f"there is no rank {self.rank!r} among {self.count!r} workers")
        if not isinstance(self.name, str):
            raise Error(f"the workers' name must be text, not {self.name!r}")
        seconds("the workers' timeout", self.timeout)


def resolve(workers: Workers | dist.ProcessGroup | None, model: object) -> Workers:
    """Turns the `workers` option into a Workers. With a process group, this is a collective."""
    if workers is None:
        workers = _group_of(model) or Workers(0, 1)
    if isinstance(workers, Workers):
        return workers
    if not isinstance(workers, dist.ProcessGroup):
        raise Error(f"workers must be a Workers, or a process group of this rank's: {workers!r}")
    mine = bytearray(secrets.token_bytes(16))
    everyone = bytearray(len(mine) * workers.size())
    TorchGroup(workers, Workers.timeout, "workers").all_gather(
        memoryview(mine), memoryview(everyone)
    )
    return Workers(workers.rank(), workers.size(), name=everyone[: len(mine)].hex())


def _group_of(model: object) -> dist.ProcessGroup | None:
    """Returns the process group that a model's DTensors are spread over, if any."""
    if not isinstance(model, torch.nn.Module | Mapping):
        return None
    tensors = model.values() if isinstance(model, Mapping) else model.parameters()
    meshes = dict.fromkeys(t.device_mesh for t in tensors if isinstance(t, DTensor))
    ranks = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
    if len(ranks) <= 1:
        return None
    if len(ranks) == dist.get_world_size():
        return dist.group.WORLD
    for mesh in meshes:
        if mesh.ndim == 1 and mesh.size() == len(ranks):
            return mesh.get_group()
    raise Error("pass as workers= the process group that the model's DTensors are spread over")
