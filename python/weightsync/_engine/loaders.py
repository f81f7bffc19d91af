"""Loaders: engines that take a version through their own code, and expose no tensors to write."""

import abc
import contextlib
import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from weightsync._engine.engine_model import EngineModel
from weightsync._engine.pages import Unowned, memory_of, tensor_on_gpu, tensors_in
from weightsync._engine.slices import Slot
from weightsync._errors import EngineError, Error
from weightsync._model.configs import ConfigReader, owner_of
from weightsync._model.hf_layout.names import Naming
from weightsync._model.tensors import DTYPES, NAMES, UNKNOWN, torch_device
from weightsync._native import Config, Pages, Region, TensorInfo, VersionDigests

Named = tuple[str, torch.Tensor]
LoadWeights = Callable[[Iterator[Named]], object]


class StagedVersion(NamedTuple):
    """A verified version in a loader's buffer. The binding makes it."""

    manifest: list[TensorInfo]
    pages: Pages
    offsets: list[int]
    kept: list[int]
    """The positions in the manifest of the tensors that the version lacks."""
    adapter: tuple[str, dict[str, str]] | None
    """For an adapter that the engine serves itself: its PEFT config, and its stored names."""

    def tensors(self, gpu: int = -1, owns_pages: bool = True) -> list[torch.Tensor]:
        """Returns views of the buffer. `gpu` is the loader's. The buffer may not be on it."""
        pages = self.pages if owns_pages else Unowned.of(self.pages)
        if not pages.is_on_gpu:
            return tensors_in(memory_of(pages), self.manifest, self.offsets)
        return [
            tensor_on_gpu(pages, offset, DTYPES[info.dtype], info.shape, torch_device(gpu))
            for info, offset in zip(self.manifest, self.offsets, strict=True)
        ]


class Loader(EngineModel, abc.ABC):
    """The Python side of Loader in server_side/swap/loader.h.

    For each version the core calls `stage`, `pause` and `load`, in that order and one at a time. It
    calls `end` afterwards, even if one of them has failed.
    """

    is_loader = True
    gpu = -1
    """The GPU that versions are staged on, if it has room. -1 is the CPU."""
    takes_adapters = True
    may_take_free_memory = True
    reserved: Pages | None = None
    shows_served = False
    """Whether the loader has the method `read_served`."""
    digests: VersionDigests
    """On worker 0, the core sets this before each `stage`. It has all workers' tensors."""

    def __init__(self, manifest: list[TensorInfo]) -> None:
        """With an empty manifest, the loader accepts whichever tensors the trainer has."""
        self.manifest = manifest
        self.regions = [Region([0] * len(each.shape), each.shape) for each in manifest]

    def before_staging(self) -> None:
        """Runs before a buffer is chosen. A version that is dropped here frees its buffer."""

    @abc.abstractmethod
    def stage(self, version: StagedVersion) -> None: ...

    @abc.abstractmethod
    def load(self, step: int, seconds: float) -> None: ...


class FunctionLoader(Loader):
    """A loader that calls a user's `load_weights` function."""

    takes_adapters = False

    def __init__(
        self, load_weights: LoadWeights, naming: Naming, slots: object, device: object
    ) -> None:
        listed = _checked_slots(slots, naming)
        groups, self._order = _group_tied(listed)
        super().__init__([_info_of(tied) for tied in groups])
        self.regions = [Region(slot.offsets or (), slot.tensor.shape) for slot, *_ in groups]
        self.gpu = _gpu_of(device, listed)
        self.takes_any_tensors = slots is None and device is None
        """Whether a trainer in this process may pass it whole tensors, on the trainer's device."""
        self._load_weights = load_weights
        self._naming = naming
        own = getattr(load_weights, "config", None)  # the loader in trl.py has one
        is_given = isinstance(own, Config)
        self.config = own if is_given else ConfigReader().read(owner_of(load_weights), None)
        self._staged: list[Named] = []
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._gpu_to_synchronize = self.gpu if self.gpu >= 0 else current
        self.thread: int | None = None  # the thread that is inside `load_weights`, if any

    def stage(self, version: StagedVersion) -> None:
        tensors = version.tensors(self.gpu)
        if self._order:
            self._staged = [(name, tensors[i]) for name, i in self._order]
        else:
            self._staged = list(under_each_name(version.manifest, tensors))

    def load(self, step: int, seconds: float) -> None:
        staged, self._staged = self._staged, []
        # A version in pinned host memory goes to the GPU one tensor at a time.
        device = torch_device(self.gpu)
        self.take(((name, each.to(device)) for name, each in staged), [name for name, _ in staged])

    def end(self) -> None:
        self._staged = []

    def take(self, tensors: Iterable[Named], names: Sequence[str]) -> None:
        naming = self._naming
        wanted = ((naming.renamed(name), each) for name, each in tensors if not naming.skips(name))
        count = sum(not naming.skips(name) for name in names)
        self.thread = threading.get_ident()
        try:
            with _synchronized(self._gpu_to_synchronize), torch.no_grad():
                loaded = feed_all(self._load_weights, _refuse_modified_ties(wanted), count)
        finally:
            self.thread = None
        # vLLM's `load_weights` returns the names that it has loaded.
        if isinstance(loaded, set | frozenset) and not loaded:
            raise EngineError("load_weights says that it has loaded no tensor")


def _checked_slots(slots: object, naming: Naming) -> list[Slot]:
    if slots is None:
        return []
    listed = list(slots) if isinstance(slots, Iterable) else []
    if not listed or not all(isinstance(slot, Slot) for slot in listed):
        raise Error("slots must be a list of one or more weightsync.Slots")
    if naming.has_rules:
        raise Error("rename and skip do not apply to slots. Give each slot its checkpoint name")
    return listed


def _group_tied(slots: list[Slot]) -> tuple[list[list[Slot]], list[tuple[str, int]]]:
    """Groups the slots that differ only in name. Also returns each slot's name and group."""
    groups: list[list[Slot]] = []
    positions: dict[Hashable, int] = {}
    order = []
    for slot in slots:
        own = slot.tensor
        memory = own.untyped_storage()._cdata, own.storage_offset(), own.shape, own.stride()
        at = positions.setdefault((memory, own.dtype, slot.shape, slot.offsets), len(groups))
        if at == len(groups):
            groups.append([])
        groups[at].append(slot)
        order.append((slot.name, at))
    return groups, order


def _refuse_modified_ties(tensors: Iterable[Named]) -> Iterator[Named]:
    """Raises if a tensor comes a second time, and the reader has written to it since the first."""
    seen = WeakIdKeyDictionary()
    for name, tensor in tensors:
        if not tensor.is_inference():
            first, version = seen.setdefault(tensor, (name, tensor._version))
            if version != tensor._version:
                raise EngineError(
                    f"load_weights has modified {first}, to which {name} is tied. Clone it first"
                )
        yield name, tensor
        del tensor


def _info_of(tied: list[Slot]) -> TensorInfo:
    slot = tied[0]
    if (dtype := NAMES.get(slot.tensor.dtype)) is None:
        raise Error(
            f"{slot.name} has the dtype {slot.tensor.dtype}, which weightsync does not support"
        )
    return TensorInfo(
        list(dict.fromkeys(each.name for each in tied)), slot.shape or (), dtype, UNKNOWN
    )


def _gpu_of(device: object, slots: list[Slot]) -> int:
    """Returns the index of the GPU that `device` names, or else that the slots are on, or -1."""
    if device is None:
        gpus = sorted({slot.tensor.get_device() for slot in slots if slot.tensor.is_cuda})
        if len(gpus) > 1:
            raise Error(f"the slots are on the GPUs {gpus}. Say with device= which to stage on")
        return gpus[0] if gpus else -1
    named = None
    if type(device) is int and device >= 0:
        named = torch.device("cuda", device)
    elif isinstance(device, str | torch.device):
        with contextlib.suppress(RuntimeError):
            named = torch.device(device)
    if named is None or named.type not in ("cpu", "cuda"):
        raise Error(f"device must be 'cpu' or a GPU such as 'cuda:0', not {device!r}")
    if named.type == "cpu":
        return -1
    if (named.index or 0) >= (count := torch.cuda.device_count()):
        raise Error(f"device is {named}, but torch sees {count} GPU(s)")
    return torch.cuda.current_device() if named.index is None else named.index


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
        raise EngineError(f"its function returned after reading {taken} of the {count} tensors")
    return result


def require_not_async(result: object) -> object:
    """Returns `result`, unless it is a coroutine, which means that the call has not run."""
    if inspect.iscoroutine(result):
        result.close()
        raise EngineError(f"{result.__qualname__} is async, and so has not run. Wrap it")
    return result


def under_each_name(manifest: list[TensorInfo], tensors: list[torch.Tensor]) -> Iterator[Named]:
    """Yields each tensor once for each of its names.

    It empties `tensors` as it goes, so that a tensor is freed as soon as the reader drops it.
    """
    tensors.reverse()
    for info in manifest:
        for name in info.names:
            yield name, tensors[-1]
        del tensors[-1]
