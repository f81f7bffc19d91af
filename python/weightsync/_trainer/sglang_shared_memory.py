"""Hands buckets to a stock SGLang on this host, as torch's own tensors in shared memory."""

import base64
import contextlib
import io
import os
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.reductions import rebuild_storage_filename

from weightsync._errors import EngineError
from weightsync._model.tensors import DTYPES
from weightsync._native import TensorInfo

_LISTENING = "0A"  # in /proc/net/tcp
_SHARED_FOLDERS = "/dev/shm", os.environ.get("TMPDIR", "/tmp")  # torch's manager listens in TMPDIR


def shares_memory(port: int) -> bool:
    """Whether this user's SGLang listens on the port, and sees this process's shared memory.

    A worker that cannot open a tensor's memory crashes, so a forwarded port must not pass.
    """
    sockets = set()
    for table in Path("/proc/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            if row[1].endswith(f":{port:04X}") and row[3] == _LISTENING:
                sockets.add(f"socket:[{row[9]}]")
    for worker in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if not (worker / "cmdline").read_bytes().startswith(b"sglang::scheduler"):
                continue
            parent = _parent_of(worker)  # or SGLang's data-parallel controller is between them
            if _has_any(parent, sockets) or _has_any(_parent_of(parent), sockets):
                sees = (os.path.samefile(f"{worker}/root{each}", each) for each in _SHARED_FOLDERS)
                return worker.stat().st_uid == os.geteuid() and all(sees)
    return False


def _parent_of(process: Path) -> Path:
    return Path("/proc", (process / "stat").read_bytes().rpartition(b")")[2].split()[1].decode())


def _has_any(process: Path, sockets: set[str]) -> bool:
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(descriptor) in sockets:
                return True
    return False


class SharedBucket:
    """Holds one bucket at a time, in `copies` copies that the workers divide among them."""

    def __init__(self, size: int, copies: int) -> None:
        self._copies = [_new_shared(size) for _ in range(copies)]

    def fill(
        self, manifest: list[TensorInfo], parts: list[torch.Tensor], workers: int
    ) -> list[str]:
        """`parts` are the tensors' bytes. Returns the payload for each worker."""
        named = []
        for memory in self._copies:
            views = memory[: sum(map(len, parts))].split([len(each) for each in parts])
            torch._foreach_copy_(views, parts)
            typed = zip(manifest, views, strict=True)
            named.append([(i.name, own.view(DTYPES[i.dtype]).view(i.shape)) for i, own in typed])
        return [_serialised(named[worker % len(named)]) for worker in range(workers)]


def _new_shared(size: int) -> torch.Tensor:
    storage = torch.UntypedStorage._new_using_filename_cpu(max(size, 1))
    try:  # or a write to a full /dev/shm would kill the trainer
        with open(b"/dev/shm" + storage._share_filename_cpu_()[1], "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise EngineError(f"/dev/shm cannot hold a bucket of {size} bytes: {error}") from None
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def _by_file_name(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """torch's default passes descriptors, which only the trainer's own children could fetch."""
    storage._shared_incref()  # which the worker undoes
    return rebuild_storage_filename, (torch.UntypedStorage, *storage._share_filename_cpu_())


def _serialised(tensors: list[tuple[str, torch.Tensor]]) -> str:
    pickler = ForkingPickler(file := io.BytesIO())
    pickler.dispatch_table[torch.UntypedStorage] = _by_file_name
    pickler.dump(tensors)
    return base64.b64encode(file.getvalue()).decode()
