import operator
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch


class Homes:
    """Which tensor or module is under which name. A check takes a tenth of the time of a walk."""

    def __init__(self, model: torch.nn.Module | Mapping[str, torch.Tensor]) -> None:
        tables: list[Mapping[str, Any]]
        if isinstance(model, torch.nn.Module):
            tables = [t for m in model.modules() for t in (m._modules, m._parameters, m._buffers)]
        else:
            tables = [model]
        self._empty = [table for table in tables if not table]
        self._tables = [table for table in tables if table]
        self._values = [table.values() for table in self._tables]
        self._names = [*chain.from_iterable(self._tables)]
        self._residents = [*chain.from_iterable(self._values)]

    def are_unchanged(self) -> bool:
        return (
            not any(self._empty)
            and [*chain.from_iterable(self._tables)] == self._names
            and all(map(operator.is_, chain.from_iterable(self._values), self._residents))
        )
