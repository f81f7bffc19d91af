"""Reads a pickle without importing or calling anything that it names."""

import io
import pickle
from typing import Any


class Stub:
    """Stands in for a pickled object, and records its class or function name and its arguments."""

    name = ""
    arguments: tuple[Any, ...]
    state: Any = None
    entries: dict[Any, Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Stub":
        made = super().__new__(cls)
        made.arguments, made.entries = arguments, {}
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def __call__(self, *arguments: Any) -> "Stub":
        return Stub(*arguments)

    def extend(self, items: Any) -> None:
        """Drops the items, because nothing that is needed is stored in a subclass of list."""


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type("Named", (Stub,), {"name": f"{module}.{name}"})

    def persistent_load(self, key: Any) -> Stub:
        return Stub(key)


def unpickle(data: bytes) -> Any:
    return _Reader(io.BytesIO(data), encoding="utf-8").load()
