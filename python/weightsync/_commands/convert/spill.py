"""Keeps a model's tensors in unnamed temporary files, so that few are in memory at a time."""

import math
import mmap
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from weightsync._errors import CheckpointError

_SEGMENT = 1 << 30
_BAR = 30


class Spill:
    """Allocates file-backed tensors. It also shows the publisher's progress in a bar."""

    def __init__(self, folder: Path, last_pass: str = "writing") -> None:
        self._folder = folder
        self._segments: list[mmap.mmap] = []
        self._used = 0  # bytes of the last segment
        self._passes = ["checking", last_pass]
        self._shown = 0.0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(shape)
        if count == 0:
            return torch.empty(shape, dtype=dtype)
        size = -(-count * dtype.itemsize // 64) * 64
        if not self._segments or self._used + size > len(self._segments[-1]):
            self._begin_segment(max(size, _SEGMENT))
        try:
            # Reserve the space, because on a full disk a write to the mapping would kill the
            # process.
            os.posix_fallocate(self._file.fileno(), self._used, size)
        except OSError as error:
            raise CheckpointError(f"{self._folder} has no room for the model: {error}") from None
        at, self._used = self._used, self._used + size
        return torch.frombuffer(self._segments[-1], dtype=dtype, count=count, offset=at).view(shape)

    def _begin_segment(self, size: int) -> None:
        self.close()
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._file.truncate(size)
        self._segments.append(mmap.mmap(self._file.fileno(), size))
        self._used = 0

    def close(self) -> None:
        """Closes the current file. The tensors stay valid."""
        if self._segments:
            self._file.close()

    def advance(self, doing: str, done: float) -> None:
        """Drops the tensors' pages from memory, and updates the progress bar."""
        for segment in self._segments:
            segment.madvise(mmap.MADV_DONTNEED)  # what was written stays in the file
        if sys.stderr.isatty() and (done == 1 or time.monotonic() > self._shown + 0.1):
            self._shown = time.monotonic()
            bar = ("#" * int(done * _BAR)).ljust(_BAR)
            end = "\n" if done == 1 else ""
            print(f"\r{doing:<9}[{bar}] {done:4.0%}", end=end, file=sys.stderr, flush=True)

    def on_bucket(self, done: float) -> None:
        self.advance(self._passes[0], done)
        if done == 1 and len(self._passes) > 1:
            del self._passes[0]
