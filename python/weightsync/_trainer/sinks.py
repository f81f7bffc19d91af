"""Engines in the trainer's own process that take whole tensors, on the caller's thread."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any

from weightsync import _native
from weightsync._engine.loaders import Function, Named, hand_over, require_done
from weightsync._errors import EngineError
from weightsync._model.tensors import DTYPES, Info
from weightsync._trainer.full_tensors import in_buckets

_RESETS = ("reset_prefix_cache", "reset_encoder_cache", "reset_mm_cache", "flush_cache")


class Taker(abc.ABC):
    """As Taker in trainer_side/gathered/sink.h."""

    name: str
    feeder: _native.Feeder | None = None
    config: _native.Config | None = None

    def take(self, manifest: list[Info], ends: list[int], device: int, feed: _native.Feed) -> None:
        self.read(manifest, in_buckets(manifest, ends, device, lambda _, outs: feed.fill(outs)))

    @abc.abstractmethod
    def read(self, manifest: list[Info], tensors: Iterator[Named]) -> None: ...


class Colocated(Taker):
    def __init__(self, name: str, loader: Function, feeder: _native.Feeder) -> None:
        self.name, self.feeder, self._loader = name, feeder, loader
        self.config = loader.config

    def read(self, manifest: list[Info], tensors: Iterator[Named]) -> None:
        self._loader.take(tensors, [name for names, *_ in manifest for name in names])


def is_client(engine: object) -> bool:
    return any(_has(engine, method) for method in ("update_named_params", "update_named_param"))


class Client(Taker):
    """As TRL's VLLMClient is, or was."""

    def __init__(self, client: Any) -> None:
        self.name, self._client = f"the {type(client).__name__}", client

    def read(self, manifest: list[Info], tensors: Iterator[Named]) -> None:
        client = self._client
        metadata = [
            (name, str(DTYPES[dtype]).removeprefix("torch."), list(shape))
            for names, shape, dtype, _ in manifest
            for name in names
        ]
        if _has(client, "update_named_params"):
            hand_over(lambda all: client.update_named_params(metadata, all), tensors, len(metadata))
        else:
            has_rounds = _has(client, "weight_update")
            with client.weight_update() if has_rounds else contextlib.nullcontext():
                for name, tensor in tensors:
                    require_done(client.update_named_param(name, tensor))
        for reset in _RESETS:
            if _has(client, reset) and require_done(getattr(client, reset)()) is False:
                raise EngineError(f"its {reset} has failed")


def _has(client: object, method: str) -> bool:
    return callable(getattr(client, method, None))
