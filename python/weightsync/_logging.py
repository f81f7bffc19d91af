"""Forwards the C++ core's log messages to the logger "weightsync".

The messages come through a pipe, so that no thread of the core waits for the GIL or for a handler.
"""

import atexit
import contextlib
import logging
import os
import threading

from weightsync import _native

_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING)  # as in sync/base/log.h
_started_pids: set[int] = set()  # a forked child needs a thread of its own


def start() -> None:
    if (pid := os.getpid()) in _started_pids:
        return
    _started_pids.add(pid)
    source, sink = os.pipe()
    os.set_blocking(sink, False)
    thread = threading.Thread(target=_forward, args=(source,), name="weightsync-log", daemon=True)
    thread.start()
    _native.log_to(sink)
    atexit.register(_finish, pid, sink, thread)


def _forward(source: int) -> None:
    logger, rest = logging.getLogger("weightsync"), b""
    while True:
        *lines, rest = (rest + os.read(source, 1 << 16)).split(b"\n")
        for line in lines:
            if not line:
                return
            logger.log(_LEVELS[int(line[:1])], "%s", line[1:].decode(errors="backslashreplace"))


def _finish(pid: int, sink: int, thread: threading.Thread) -> None:
    if pid == os.getpid():
        with contextlib.suppress(OSError):
            os.write(sink, b"\n")
        thread.join(1)
