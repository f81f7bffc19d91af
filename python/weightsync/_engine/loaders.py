"""Loaders: engines that take a version through their own code, and expose no tensors to write."""

import abc
import contextlib
import ctypes
import inspect
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from weightsync._engine.engine_model import EngineModel
from weightsync._errors import EngineError
from weightsync._model.configs import ConfigReader, owner_of
from weightsync._model.hf_layout.names import Naming
from weightsync._model.tensors import DTYPES
from weightsync._native import Config, Pages, Region, TensorInfo

Named = tuple[str, torch.Tensor]
LoadWeights = Callable[[Iterator[Named]], object]


class StagedVersion(NamedTuple):
    """A verified version in a loader's buffer. The binding makes it."""

    manifest: list[TensorInfo]
    pages: Pages
    offsets: list[int]
    digests: list[str]
    kept: list[int]
    """The positions in the manifest of the tensors that the version lacks."""
    adapter: tuple[str, dict[str, str]] | None
    """For an adapter that the engine serves itself: its PEFT config, and its stored names."""

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(memory_of(self.pages), self.manifest, self.offsets)


class Loader(EngineModel, abc.ABC):
    """The Python side of Loader in server_side/swap/loader.h.

    For each version the core calls `stage`, `pause` and `load`, in that order and one at a time. It
    calls `end` afterwards, even if one of them has failed.
    """

    is_loader = True

    def __init__(self, manifest: list[TensorInfo]) -> None:
        """With an empty manifest, the loader accepts whichever tensors the trainer has."""
        self.manifest = manifest
        self.regions = [Region([0] * len(each.shape), each.shape) for each in manifest]

    @abc.abstractmethod
    def stage(self, version: StagedVersion) -> None: ...

    @abc.abstractmethod
    def load(self, step: int, seconds: float) -> None: ...


class FunctionLoader(Loader):
    """A loader that calls a user's `load_weights` function."""

    def __init__(self, load_weights: LoadWeights, naming: Naming) -> None:
        super().__init__([])
        self._load_weights = load_weights
        self._naming = naming
        own = getattr(load_weights, "config", None)  # the loader in trl.py has one
        is_given = isinstance(own, Config)
        self.config = own if is_given else ConfigReader().read(owner_of(load_weights), None)
        self._staged: list[Named] = []
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self.thread: int | None = None  # the thread that is inside `load_weights`, if any

    def stage(self, version: StagedVersion) -> None:
        self._staged = list(under_each_name(version.manifest, version.tensors()))

    def load(self, step: int, seconds: float) -> None:
        staged, self._staged = self._staged, []
        self.take(staged, [name for name, _ in staged])

    def end(self) -> None:
        self._staged = []

    def take(self, tensors: Iterable[Named], names: Sequence[str]) -> None:
        naming = self._naming
        wanted = ((naming.renamed(name), each) for name, each in tensors if not naming.skips(name))
        count = sum(not naming.skips(name) for name in names)
        self.thread = threading.get_ident()
        try:
            with _synchronized(self._gpu):
                loaded = feed_all(self._load_weights, wanted, count)
        finally:
            self.thread = None
        # vLLM's `load_weights` returns the names that it has loaded.
        if isinstance(loaded, set | frozenset) and not loaded:
            raise EngineError("load_weights says that it has loaded no tensor")


@contextlib.contextmanager
def _synchronized(gpu: int | None) -> Iterator[None]:
    """Synchronises the GPU before and after a load.

    Kernels that were queued under a pin may still run after the pin ends, and the loader's own
    kernels may still run after it returns.
    """
    if gpu is None:
        yield
        return
    with torch.cuda.device(gpu):
        torch.cuda.synchronize()
        yield
        torch.cuda.synchronize()


def feed_all(take: LoadWeights, tensors: Iterable[Named], count: int) -> object:
    """Calls `take` with the tensors, and raises if it returns before it has read all of them."""
    taken = 0

    def counted() -> Iterator[Named]:
        nonlocal taken
        for named in tensors:
            taken += 1
            yield named
            del named

    result = require_not_async(take(counted()))
    if taken < count:
        raise EngineError(f"it returned after reading {taken} of the {count} tensors")
    return result


def require_not_async(result: object) -> object:
    """Returns `result`, unless it is a coroutine, which means that the call has not run."""
    if inspect.iscoroutine(result):
        result.close()
        raise EngineError(f"{result.__qualname__} is async, and so has not run. Wrap it")
    return result


def memory_of(pages: Pages) -> Any:
    """Returns a Python buffer over the pages, which keeps them alive."""
    memory: Any = (ctypes.c_char * pages.size).from_address(pages.address)
    memory.pages = pages
    return memory


def tensors_in(memory: Any, manifest: list[TensorInfo], offsets: list[int]) -> list[torch.Tensor]:
    """Returns the manifest's tensors as views of `memory`. Each tensor keeps `memory` alive."""
    return [
        torch.frombuffer(memory, dtype=DTYPES[info.dtype], count=count, offset=at).view(info.shape)
        if (count := math.prod(info.shape))
        else torch.empty(info.shape, dtype=DTYPES[info.dtype])
        for info, at in zip(manifest, offsets, strict=True)
    ]


def under_each_name(manifest: list[TensorInfo], tensors: list[torch.Tensor]) -> Iterator[Named]:
    """Yields each tensor once for each of its names.

    It empties `tensors` as it goes, so that a tensor is freed as soon as the reader drops it.
    """
    tensors.reverse()
    for info in manifest:
        for name in info.names:
            yield name, tensors[-1]
        del tensors[-1]
