"""Tells the C++ core which pieces of which tensors this rank holds."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from weightsync import _fsdp2
from weightsync._tensors import BUFFER, PARAMETER, Shard, identity_of, view_of
from weightsync._walk import Value, Walk

Model = (
    torch.nn.Module | Mapping[str, torch.Tensor] | Callable[[], Iterable[tuple[str, torch.Tensor]]]
)
# The fields are listed in binding/trainer_side.cc.
Holding = tuple[Any, ...]
Described = tuple[list[tuple[Holding, tuple[Holding, Holding, bool, float] | None]], list[int]]


class Description:
    """The core calls it once. It keeps the tensors alive, as the core has only their addresses."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._axes: dict[Hashable, int] = {}
        self._positions: list[int] = []
        self._alive: list[torch.Tensor] = []
        self.root: Any = None  # the module inside all wrappers
        self.failure: Exception | None = None

    def __call__(self) -> Described:
        try:
            walk = Walk(self._model)
            self.root = walk.root
            return self._describe(walk)
        except Exception as error:
            self.failure = error
            raise

    def _describe(self, walk: Walk) -> Described:
        tensors: dict[Hashable, Any] = {}
        for name, value, role, lora in walk.entries:
            identity, holding = self._hold(name, value, role)
            adapter = None
            if lora is not None:
                of_a, a = self._hold(f"{name} (LoRA A)", lora.a, PARAMETER)
                of_b, b = self._hold(f"{name} (LoRA B)", lora.b, PARAMETER)
                adapter = (a, b, lora.transposed, lora.scale)
                # An adapter on one of two tied weights unties them.
                identity = (identity, of_a, of_b, lora.transposed, lora.scale)
            if identity in tensors:
                tensors[identity][0][0].append(name)
            else:
                tensors[identity] = (holding, adapter)
        return list(tensors.values()), self._positions

    def _hold(self, name: str, value: Value, role: int) -> tuple[Hashable, Holding]:
        if not isinstance(value, Shard):
            if not isinstance(value, DTensor):
                self._alive.append(value)
                view = view_of(value, name)
                holding = ([name], view[2], view[1], role, role == PARAMETER, 0, 0, 0, view)
                return identity_of(value, view), holding
            value = _fsdp2.shard_of(value, name)
        local, shape, identity, over, position, offset, chunk = value
        axis = self._axes.setdefault(over, len(self._axes)) if chunk else 0
        if chunk and axis == len(self._positions):
            self._positions.append(position)
        self._alive.append(local)
        view = view_of(local, name)
        return identity, ([name], shape, view[1], role, role != BUFFER, axis, offset, chunk, view)
