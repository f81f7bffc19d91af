"""This process's resident memory, shared pages included, in bytes."""

import contextlib
import ctypes
import gc
from pathlib import Path


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def resident() -> int:
    return _status("VmRSS:")


def peak() -> int:
    return _status("VmHWM:")


def baseline() -> int:
    """Gives free memory back, so that its reuse counts, and starts a new peak."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # glibc alone has it
        ctypes.CDLL(None).malloc_trim(0)
    with contextlib.suppress(OSError):  # the peak is then the process's, which errs upwards
        Path("/proc/self/clear_refs").write_text("5")
    return resident()
