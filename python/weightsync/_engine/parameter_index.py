"""A quick check of whether an engine has replaced any of its modules or tensors."""

import operator
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch

_tables_of = operator.attrgetter("_modules", "_parameters", "_buffers")


def _are_same(now: Iterable[Iterable[object]], before: list[Any]) -> bool:
    return all(map(operator.is_, chain.from_iterable(now), before))


class ParameterIndex:
    """Records the module or tensor under each name. Checking it takes a tenth of a walk's time."""

    def __init__(self, model: torch.nn.Module | Mapping[str, torch.Tensor]) -> None:
        self._modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
        self._all: list[Any] = [*chain.from_iterable(map(_tables_of, self._modules))] or [model]
        self._is_checkable = all(isinstance(t, Mapping) for t in self._all)  # False for TorchScript
        self._empty = [table for table in self._all if not table]
        self._tables = [table for table in self._all if table and self._is_checkable]
        self._values = [table.values() for table in self._tables]
        self._names = [*chain.from_iterable(self._tables)]
        self._entries = [*chain.from_iterable(self._values)]

    def is_unchanged(self) -> bool:
        return (
            self._is_checkable
            and not any(self._empty)
            and _are_same(map(_tables_of, self._modules), self._all)
            and [*chain.from_iterable(self._tables)] == self._names
            and _are_same(self._values, self._entries)
        )

    def contains_all(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether all of these tensors were in the model when the index was made."""
        return set(map(id, self._entries)).issuperset(map(id, tensors))
