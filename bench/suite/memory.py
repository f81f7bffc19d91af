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


def shared() -> int:
    return _status("RssShmem:")


def peak() -> int:
    return _status("VmHWM:")


def baseline() -> int:
    """Returns the resident bytes, after releasing free memory and resetting the peak.

    Free memory is released so that its reuse counts as growth.
    """
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc has malloc_trim
        ctypes.CDLL(None).malloc_trim(0)
    with contextlib.suppress(OSError):  # without the reset, the peak can only be too high
        Path("/proc/self/clear_refs").write_text("5")
    return resident()
