"""Tells the C++ core which pieces of which tensors this rank holds."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from weightsync import _fsdp2
from weightsync._adapters import Change, Choice, Tokens, Value
from weightsync._errors import Error
from weightsync._tensors import (
    BUFFER,
    PARAMETER,
    Shard,
    View,
    identity_of,
    stream_of,
    torch_device,
    view_of,
)
from weightsync._walk import Walk

Model = (
    torch.nn.Module | Mapping[str, torch.Tensor] | Callable[[], Iterable[tuple[str, torch.Tensor]]]
)
# The fields are listed in binding/trainer_side.cc.
Holding = tuple[Any, ...]
Held = tuple[Holding, tuple[tuple[Any, ...], ...]]  # with what adapters do to it
Described = tuple[list[Held], list[int], int, int]  # then the positions, device and stream


class Description:
    """The core calls it once. It keeps the tensors alive, as the core has only their addresses."""

    def __init__(self, model: Model, adapter: Choice) -> None:
        self._adapter = adapter
        self._model = model
        self._axes: dict[Hashable, int] = {}
        self._positions: list[int] = []
        self._alive: list[torch.Tensor] = []
        self._devices: set[int] = set()
        self._is_scattered = False
        self.device = -1
        self.root: Any = None  # the module inside all wrappers
        self.failure: Exception | None = None

    def __call__(self) -> Described:
        try:
            walk = Walk(self._model, self._adapter)
            self.root = walk.root
            tensors = self._describe(walk)
            self.device = max(self._devices, default=-1)
            if len(self._devices) > 1:
                self.device = _home_of(tensors)
                self._is_scattered = True
                tensors = self._describe(walk)
            return tensors, self._positions, self.device, stream_of(self.device)
        except Exception as error:
            self.failure = error
            raise

    def _describe(self, walk: Walk) -> list[Held]:
        tensors: dict[Hashable, Any] = {}
        for name, value, role, changes in walk.entries:
            identity, holding = self._hold(name, value, role)
            described: tuple[Any, ...] = ()
            for change in changes:
                # An adapter on one of two tied weights unties them.
                of_change, held = self._hold_change(name, change)
                identity, described = (identity, of_change), (*described, held)
            if identity in tensors:
                tensors[identity][0][0].append(name)
            else:
                tensors[identity] = (holding, described)
        return list(tensors.values())

    def _hold_change(self, name: str, change: Change) -> tuple[Hashable, tuple[Any, ...]]:
        if isinstance(change, Tokens):
            of_rows, rows = self._hold(f"{name} (trainable tokens)", change.rows, PARAMETER)
            return (of_rows, change.indices), (rows, change.indices)
        of_a, a = self._hold(f"{name} (LoRA A)", change.a, PARAMETER)
        of_b, b = self._hold(f"{name} (LoRA B)", change.b, PARAMETER)
        of_m, m = None, None
        if change.magnitude is not None:
            of_m, m = self._hold(f"{name} (DoRA magnitude)", change.magnitude, PARAMETER)
        settings = change.transposed, change.scale, change.experts
        return (of_a, of_b, of_m, settings), (a, b, *settings, m)

    def _hold(self, name: str, value: Value, role: int) -> tuple[Hashable, Holding]:
        if not isinstance(value, Shard):
            if not isinstance(value, DTensor):
                view = view_of(value, name)
                usable = self._usable(value, view, name)
                holding = ([name], view[2], view[1], role, role == PARAMETER, 0, 0, 0, usable)
                return identity_of(value, view), holding
            value = _fsdp2.shard_of(value, name)
        local, shape, identity, over, position, offset, chunk = value
        axis = self._axes.setdefault(over, len(self._axes)) if chunk else 0
        if chunk and axis == len(self._positions):
            self._positions.append(position)
        view = self._usable(local, view_of(local, name), name)
        return identity, ([name], shape, view[1], role, role != BUFFER, axis, offset, chunk, view)

    def _usable(self, tensor: torch.Tensor, view: View, name: str) -> View:
        """The view of the tensor, or of a copy, if the kernels cannot read it where it is."""
        self._devices.add(view[4])
        self._alive.append(tensor)
        if self._is_scattered and view[4] != self.device:
            tensor = tensor.detach().to(torch_device(self.device))
        elif view[4] < 0 or tensor.is_contiguous():
            return view
        self._alive.append(tensor.detach().contiguous())
        return view_of(self._alive[-1], name)


def _home_of(tensors: list[Held]) -> int:
    """The device with most of the model. Under CPU offload, FSDP leaves buffers on the GPU."""
    elements: Counter[int] = Counter()
    card = None
    for (names, shape, *_, view), _ in tensors:
        elements[view[4]] += math.prod(shape)
        if view[4] >= 0 and card not in (None, view[4]):
            raise Error(
                f"{names[0]} is on cuda:{view[4]}, and other tensors on cuda:{card}. "
                "Each rank must keep its part of the model on one GPU"
            )
        card = view[4] if view[4] >= 0 else card
    return elements.most_common(1)[0][0]
