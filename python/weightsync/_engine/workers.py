"""Which processes make up an engine."""

import dataclasses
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
    address: str = ""
    """For workers on several hosts: the "host:port" at which worker 0 waits for the others."""

    def __post_init__(self) -> None:
        if not all(type(n) is int and 0 <= n < 2**31 for n in (self.rank, self.count)):
            raise Error(f"there is no rank {self.rank!r} among {self.count!r} workers")
        for option, text in (("name", self.name), ("address", self.address)):
            if not isinstance(text, str):
                raise Error(f"the workers' {option} must be text, not {text!r}")
        seconds("the workers' timeout", self.timeout)


def resolve(
    workers: Workers | dist.ProcessGroup | None, model: object
) -> tuple[Workers, TorchGroup | None]:
    """Turns the `workers` option into a Workers, and the group through which they meet, if any."""
    if workers is None:
        workers = _group_of(model) or Workers(0, 1)
    if isinstance(workers, Workers):
        return workers, None
    if not isinstance(workers, dist.ProcessGroup):
        raise Error(f"workers must be a Workers, or a process group of this rank's: {workers!r}")
    return Workers(workers.rank(), workers.size()), TorchGroup(workers, Workers.timeout, "workers")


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
