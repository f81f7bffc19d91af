"""Real trainer processes that save and resume on command, and can crash at any change to the disk.

As a program, this imports torch once and then forks a trainer for each socket that it is sent. The
weights are one number, which tells the checkpoints apart.
"""

import contextlib
import ctypes
import gc
import json
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import warnings
from pathlib import Path

LIBRARY = Path(__file__).parents[2] / "build/tests/libweightsync_crash_at.so"
TIMEOUT = 120


class Crashed(Exception):
    pass


class Refused(Exception):
    pass


class Trainer:
    def __init__(self, launcher, folder, options):
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(TIMEOUT)
        with theirs:
            socket.send_fds(launcher, [b"+"], [theirs.fileno()])
        self._lines = self._socket.makefile("rw")
        self._process = os.pidfd_open(self.call("open", folder=str(folder), options=options))

    def call(self, method, **arguments):
        print(json.dumps([method, arguments]), file=self._lines, flush=True)
        if not (line := self._lines.readline()):
            raise Crashed
        refusal, result = json.loads(line)
        if refusal:
            raise Refused(refusal)
        return result

    def kill(self):
        """Returns once the process has ended, and so has freed its locks."""
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._process, signal.SIGKILL)
        assert select.select([self._process], [], [], TIMEOUT)[0]
        os.close(self._process)
        self._lines.close()
        self._socket.close()


@contextlib.contextmanager
def launcher():
    """Gives the socket that a `Trainer` is started through."""
    ours, theirs = socket.socketpair()
    settings = os.environ | {"LD_PRELOAD": str(LIBRARY), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, __file__], stdin=theirs, env=settings) as process, ours:
        theirs.close()
        try:
            yield ours
        finally:
            process.kill()


class _Commands:
    def __init__(self, weightsync, torch):
        self._weightsync, self._model = weightsync, {"w": torch.zeros(1)}
        self._library = ctypes.CDLL(LIBRARY)

    def open(self, folder, options):
        assert self._library.drop_capabilities() == 0
        self._checkpoints = self._weightsync.Checkpoints(folder, share=False, **options)
        self._publisher = self._weightsync.Publisher(self._model, checkpoints=self._checkpoints)
        return os.getpid()

    def resume(self, name):
        state = {}
        step = self._weightsync.resume(self._checkpoints, self._model, state=state, name=name)
        return step, int(self._model["w"]), state.get("weights")

    def save(self, step, weights, has_state, loss, name, crash_after):
        self._model["w"].fill_(weights)
        state = {"weights": weights} if has_state else None
        metrics = None if loss is None else {"loss": loss}
        self._library.crash_after(crash_after)
        try:
            update = self._publisher.save(step, state=state, metrics=metrics, name=name)
            return update.wait().checkpoint.name
        finally:
            self._library.crash_after(-1)


def _obey(descriptor, weightsync, torch):
    commands, lines = _Commands(weightsync, torch), socket.socket(fileno=descriptor).makefile("rw")
    while line := lines.readline():
        method, arguments = json.loads(line)
        try:
            answer = None, getattr(commands, method)(**arguments)
        except Exception as error:
            answer = f"{type(error).__name__}: {error}", None
        print(json.dumps(answer), file=lines, flush=True)


def main():
    import torch

    import weightsync

    warnings.filterwarnings("ignore", "weightsync: passing over")
    logging.disable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    requests = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            try:
                _obey(descriptors[0], weightsync, torch)
            finally:
                os._exit(0)
        os.close(descriptors[0])


if __name__ == "__main__":
    main()
