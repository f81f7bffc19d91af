"""A staged version, which all of vLLM's workers map from worker 0's memory."""

import ctypes
import mmap
import os
import threading
from typing import Any

from weightsync._engine.loaders import StagedVersion
from weightsync._engine.pages import tensors_in
from weightsync._errors import EngineError
from weightsync._model.tensors import UNKNOWN
from weightsync._native import TensorInfo

_POPULATE_READ = 22  # MADV_POPULATE_READ, from Linux 5.14


def _identity(descriptor: int) -> list[Any]:
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return [boot.read(), os.fstat(descriptor).st_ino]


def describe(version: StagedVersion) -> dict[str, Any]:
    manifest, pages, offsets, *_ = version
    return {
        "process": os.getpid(),
        "descriptor": pages.descriptor,
        "identity": _identity(pages.descriptor),
        "manifest": [{"name": i.name, "shape": i.shape, "dtype": i.dtype} for i in manifest],
        "offsets": offsets,
    }


class SharedVersion:
    """A worker's copy-on-write mapping of a staged version.

    A loader may write to the tensors, so each load gets a fresh mapping. A background thread builds
    the page tables of the first mapping.
    """

    def __init__(self, described: dict[str, Any]) -> None:
        listed, self._offsets = described["manifest"], described["offsets"]
        self._manifest = [TensorInfo([i["name"]], i["shape"], i["dtype"], UNKNOWN) for i in listed]
        path = f"/proc/{int(described['process'])}/fd/{int(described['descriptor'])}"
        try:
            self._file = os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb")
            if _identity(self._file.fileno()) != described["identity"]:
                raise FileNotFoundError(path)
            self._memory: mmap.mmap | None = self._map()
        except OSError as error:
            raise EngineError(
                f"it cannot map the staged version ({error}). All of vLLM's workers must be on one "
                "host, and run as one user"
            ) from None
        self._warming = threading.Thread(target=_warm, args=(self._memory,), daemon=True)
        self._warming.start()
        self._is_used = False

    def _map(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)

    def is_warm(self) -> bool:
        return not self._warming.is_alive()

    def load_into(self, model: Any) -> None:
        """As in a checkpoint, a tied tensor has only its first name."""
        if self._is_used or self._memory is None:
            self._memory = self._map()
        self._is_used = True
        tensors = tensors_in(self._memory, self._manifest, self._offsets)
        loaded = model.load_weights(zip((i.name for i in self._manifest), tensors, strict=True))
        if loaded is not None and not loaded:
            raise EngineError("vLLM's loader has found no use for any tensor")

    def unmap(self) -> None:
        self._memory = None


def _warm(memory: mmap.mmap) -> None:
    """Builds the page tables before the pause. Unlike `mmap.madvise`, ctypes releases the GIL."""
    start = ctypes.c_char.from_buffer(memory)
    ctypes.CDLL(None).madvise(ctypes.byref(start), ctypes.c_size_t(len(memory)), _POPULATE_READ)
