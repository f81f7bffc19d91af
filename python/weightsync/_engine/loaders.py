"""Engines that have no tensors for us to write, but code of their own that takes them."""

import abc
import contextlib
import ctypes
import inspect
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from weightsync import _native
from weightsync._errors import EngineError
from weightsync._model.configs import ConfigReader, owner_of
from weightsync._model.hf_layout.load_rules import LoadRules
from weightsync._model.hf_layout.names import Naming
from weightsync._model.tensors import DTYPES, Info

Named = tuple[str, torch.Tensor]
LoadWeights = Callable[[Iterator[Named]], object]


class Loader(abc.ABC):
    """As Loader in server_side/swap/loader.h. The attributes are as those of Slots."""

    load_rules, conversions, swap, can_flip = LoadRules(), None, "copy", False
    config: _native.Config | None = None

    def __init__(self, manifest: list[Info]) -> None:
        """With no tensors, it takes whichever the trainer has."""
        self.manifest = manifest
        self.regions = [([0] * len(shape), shape) for _, shape, *_ in manifest]

    @abc.abstractmethod
    def stage(
        self, manifest: list[Info], pages: _native.Pages, offsets: list[int], notes: str
    ) -> None: ...

    @abc.abstractmethod
    def pause(self, in_flight: int, seconds: float) -> None: ...

    @abc.abstractmethod
    def load(self, step: int, seconds: float) -> None: ...

    @abc.abstractmethod
    def end(self) -> None: ...


class Function(Loader):
    """A user's `load_weights`."""

    def __init__(self, load_weights: LoadWeights, naming: Naming) -> None:
        super().__init__([])
        self._load_weights = load_weights
        self._naming = naming
        own = getattr(load_weights, "config", None)  # as that for TRL's colocated vLLM has
        is_given = isinstance(own, _native.Config)
        self.config = own if is_given else ConfigReader().read(owner_of(load_weights), None)
        self._staged: list[Named] = []
        self._card = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self.thread: int | None = None  # that is within the function

    def stage(
        self, manifest: list[Info], pages: _native.Pages, offsets: list[int], notes: str
    ) -> None:
        tensors = tensors_in(memory_of(pages), manifest, offsets)
        self._staged = list(under_each_name(manifest, tensors))

    def pause(self, in_flight: int, seconds: float) -> None:
        """Its pins have done that."""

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
            with _alone_on(self._card):
                loaded = hand_over(self._load_weights, wanted, count)
        finally:
            self.thread = None
        # vLLM's returns the names that it has loaded.
        if isinstance(loaded, set | frozenset) and not loaded:
            raise EngineError("load_weights says that it has loaded no tensor")


@contextlib.contextmanager
def _alone_on(card: int | None) -> Iterator[None]:
    """Work that was queued under a pin may outlast it, and so may the loader's own."""
    if card is None:
        yield
        return
    with torch.cuda.device(card):
        torch.cuda.synchronize()
        yield
        torch.cuda.synchronize()


def hand_over(take: LoadWeights, tensors: Iterable[Named], count: int) -> object:
    """Refuses a `take` that returns before it has read all."""
    taken = 0

    def counted() -> Iterator[Named]:
        nonlocal taken
        for named in tensors:
            taken += 1
            yield named
            del named

    result = require_done(take(counted()))
    if taken < count:
        raise EngineError(f"it returned after reading {taken} of the {count} tensors")
    return result


def require_done(result: object) -> object:
    if inspect.iscoroutine(result):
        result.close()
        raise EngineError(f"{result.__qualname__} is async, and so has not run. Wrap it")
    return result


def memory_of(pages: _native.Pages) -> Any:
    memory: Any = (ctypes.c_char * pages.size).from_address(pages.address)
    memory.pages = pages
    return memory


def tensors_in(memory: Any, manifest: list[Info], offsets: list[int]) -> list[torch.Tensor]:
    """Each keeps `memory` alive."""
    return [
        torch.frombuffer(memory, dtype=DTYPES[dtype], count=count, offset=offset).view(shape)
        if (count := math.prod(shape))
        else torch.empty(shape, dtype=DTYPES[dtype])
        for (_, shape, dtype, _), offset in zip(manifest, offsets, strict=True)
    ]


def under_each_name(manifest: list[Info], tensors: list[torch.Tensor]) -> Iterator[Named]:
    """It empties the list, so that the reader alone keeps what it has read."""
    tensors.reverse()
    for names, *_ in manifest:
        for name in names:
            yield name, tensors[-1]
        del tensors[-1]
