"""Sinks: objects in the trainer's process that are given full tensors on the caller's thread."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any

from weightsync._engine.loaders import FunctionLoader, Named, feed_all, require_not_async
from weightsync._errors import EngineError
from weightsync._model.tensors import DTYPES
from weightsync._native import Config, Coordinator, TensorInfo, TensorStream
from weightsync._trainer.full_tensors import in_buckets

_RESETS = ("reset_prefix_cache", "reset_encoder_cache", "reset_mm_cache", "flush_cache")


class FullTensorSink(abc.ABC):
    """The Python side of FullTensorSink in trainer_side/gathered/sink.h. The core calls `take`."""

    name: str
    coordinator: Coordinator | None = None
    config: Config | None = None

    def take(
        self, manifest: list[TensorInfo], ends: list[int], device: int, stream: TensorStream
    ) -> None:
        self.read(manifest, in_buckets(manifest, ends, device, lambda _, outs: stream.fill(outs)))

    @abc.abstractmethod
    def read(self, manifest: list[TensorInfo], tensors: Iterator[Named]) -> None: ...


class ColocatedSink(FullTensorSink):
    """An engine in this process whose Receiver was given a `load_weights` function."""

    def __init__(self, name: str, loader: FunctionLoader, coordinator: Coordinator) -> None:
        self.name, self.coordinator, self._loader = name, coordinator, loader
        self.config = loader.config

    def read(self, manifest: list[TensorInfo], tensors: Iterator[Named]) -> None:
        self._loader.take(tensors, [name for info in manifest for name in info.names])


def is_client(engine: object) -> bool:
    return any(_has(engine, method) for method in ("update_named_params", "update_named_param"))


class ClientSink(FullTensorSink):
    """A client object with the methods of TRL's VLLMClient, in its present or an older form."""

    def __init__(self, client: Any) -> None:
        self.name, self._client = f"the {type(client).__name__}", client

    def read(self, manifest: list[TensorInfo], tensors: Iterator[Named]) -> None:
        client = self._client
        metadata = [
            (name, str(DTYPES[info.dtype]).removeprefix("torch."), info.shape)
            for info in manifest
            for name in info.names
        ]
        if _has(client, "update_named_params"):
            feed_all(lambda all: client.update_named_params(metadata, all), tensors, len(metadata))
        else:
            has_update_context = _has(client, "weight_update")
            with client.weight_update() if has_update_context else contextlib.nullcontext():
                for name, tensor in tensors:
                    require_not_async(client.update_named_param(name, tensor))
        for reset in _RESETS:
            if _has(client, reset) and require_not_async(getattr(client, reset)()) is False:
                raise EngineError(f"its {reset} has failed")


def _has(client: object, method: str) -> bool:
    return callable(getattr(client, method, None))
