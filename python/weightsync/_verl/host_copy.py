"""A node's one copy of the newest version, which all of its rollout workers map."""

import math
import mmap
import os
from typing import NamedTuple

import torch

from weightsync._engine.receiver import Receiver
from weightsync._engine.slices import Slot

Layout = dict[str, tuple[torch.dtype, tuple[int, ...]]]
_ALIGNMENT = 64


class Address(NamedTuple):
    url: str
    path: str  # of the memory, for processes on the same node


def _sizes_of(layout: Layout) -> list[int]:
    sizes = (dtype.itemsize * math.prod(shape) for dtype, shape in layout.values())
    return [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]


def mapped(path: str, layout: Layout) -> dict[str, torch.Tensor]:
    with open(path, "r+b") as file:
        memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
    parts = zip(layout.items(), memory.split(_sizes_of(layout)), strict=True)
    return {
        name: part[: dtype.itemsize * math.prod(shape)].view(dtype).view(shape)
        for (name, (dtype, shape)), part in parts
    }


class HostCopy:
    """Receives versions in place, because the workers read it only between two transfers."""

    def __init__(self, layout: Layout, host: str, token: str) -> None:
        self._file = open(os.memfd_create("weightsync"), "r+b")  # noqa: SIM115
        self._file.truncate(sum(_sizes_of(layout)))
        path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        slots = [Slot(name, tensor) for name, tensor in mapped(path, layout).items()]
        listen = f"[{host}]:0" if ":" in host else f"{host}:0"
        self._receiver = Receiver(slots, listen=listen, token=token, swap="in_place")
        self.address = Address(str(self._receiver.url), path)
