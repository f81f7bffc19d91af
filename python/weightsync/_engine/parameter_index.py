import operator
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch

_tables_of = operator.attrgetter("_modules", "_parameters", "_buffers")


def _are_same(now: Iterable[Iterable[object]], before: list[Any]) -> bool:
    return all(map(operator.is_, chain.from_iterable(now), before))


class Homes:
    """Which tensor or module is under which name. A check takes a tenth of the time of a walk."""

    def __init__(self, model: torch.nn.Module | Mapping[str, torch.Tensor]) -> None:
        self._modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
        self._all: list[Any] = [*chain.from_iterable(map(_tables_of, self._modules))] or [model]
        self._can_tell = all(isinstance(t, Mapping) for t in self._all)  # not for TorchScript
        self._empty = [table for table in self._all if not table]
        self._tables = [table for table in self._all if table and self._can_tell]
        self._values = [table.values() for table in self._tables]
        self._names = [*chain.from_iterable(self._tables)]
        self._residents = [*chain.from_iterable(self._values)]

    def are_unchanged(self) -> bool:
        return (
            self._can_tell
            and not any(self._empty)
            and _are_same(map(_tables_of, self._modules), self._all)
            and [*chain.from_iterable(self._tables)] == self._names
            and _are_same(self._values, self._residents)
        )

    def house(self, tensors: Iterable[torch.Tensor]) -> bool:
        return set(map(id, self._residents)).issuperset(map(id, tensors))
