"""Runs objects in worker processes and calls their methods, for the demo and the benchmark."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from weightsync._errors import Error

_CALL_SECONDS = 900
_EXIT_SECONDS = 10


class Workers:
    """Calls a method on every worker's object at once, and returns their results."""

    def __init__(self, pipes: list[Connection]) -> None:
        self._pipes = pipes

    def call(self, method: str, *arguments: object) -> list[Any]:
        deadline = time.monotonic() + _CALL_SECONDS
        results: dict[object, Any] = {}
        try:
            for pipe in self._pipes:
                pipe.send((method, arguments))
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                if not wait(waiting, deadline - time.monotonic()):
                    raise Error(f"a worker did not finish {method} within {_CALL_SECONDS} s")
                for pipe in filter(Connection.poll, waiting):
                    results[pipe] = pipe.recv()
                    if isinstance(results[pipe], Error):
                        raise results[pipe]
        except (EOFError, OSError) as error:
            raise Error(f"a worker process ended during {method}") from error
        return [results[pipe] for pipe in self._pipes]


@contextlib.contextmanager
def start(make: Callable[[], object], count: int) -> Iterator[Workers]:
    """Starts `count` processes, as the ranks of a Gloo group. They share the CPUs."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pipes = []
        for rank in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(make, theirs, rank, count, folder))
            process.start()
            theirs.close()
            stack.callback(process.kill)
            stack.callback(process.join, _EXIT_SECONDS)
            pipes.append(ours)
        for pipe in pipes:
            stack.enter_context(pipe)
        yield Workers(pipes)


def _work(make: Callable[[], object], pipe: Connection, rank: int, count: int, folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // count))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(os.path.join(folder, "store"), count)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has finished, or died
        try:
            worker = make()
            while True:
                method, arguments = pipe.recv()
                pipe.send(getattr(worker, method)(*arguments))
        except Error as error:
            pipe.send(error)
    dist.destroy_process_group()
