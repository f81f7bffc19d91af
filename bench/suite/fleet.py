"""Compares publishing to eight engines on one host with publishing to one."""

import contextlib
import functools
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from suite import sliced
from suite.processes import Trainer
from weightsync import Error, Receiver
from weightsync._commands import workers
from weightsync._commands.bench.rounds import WARM_UP, shuffled
from weightsync._commands.bench.tables import mb, ms, row, table
from weightsync._commands.bench.workload import CASES, RANKS, llama

ENGINES = 8
WAYS = ("one", "all", "one behind a relay", "all behind a relay")


class Engine:
    """An engine with one model for each sync method, so that the methods can take turns."""

    def __init__(self, tiny: bool) -> None:
        self._tiny = tiny
        self._models: dict[str, torch.nn.Module] = {}

    def url(self, way: str) -> str | None:
        if way.startswith("one") and torch.distributed.get_rank() > 0:
            return None
        with torch.device("meta"):
            model = llama(self._tiny, torch.bfloat16).to_empty(device="cpu")
        model.tie_weights()
        self._models[way] = model
        return Receiver(model, listen="127.0.0.1:0").url

    def memory(self, way: str) -> object:
        """Identifies the weights' memory: the shared file that holds them, or this process."""
        if way not in self._models:
            return None
        address = next(self._models[way].parameters()).data_ptr()
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, _, _, _, inode = line.split()[:5]
            first, end = (int(each, 16) for each in span.split("-"))
            if first <= address < end and inode != "0":
                return inode
        return os.getpid()


@contextlib.contextmanager
def _relay(urls: list[str]) -> Iterator[list[str]]:
    command = [str(Path(sys.executable).with_name("weightsync")), "relay", "--listen=127.0.0.1:0"]
    quiet = os.environ | {"WEIGHTSYNC_LOG": "warning"}
    with subprocess.Popen([*command, *urls], stdout=subprocess.PIPE, text=True, env=quiet) as relay:
        try:
            if not (relay.stdout and (line := relay.stdout.readline())):
                raise Error("the relay did not start")
            yield line.split()[-1:]
        finally:
            relay.terminate()


def run(tiny: bool, rounds: int) -> None:
    columns = "one", f"{ENGINES}", "ratio", "copies served", "over loopback"
    table(f"{ENGINES} engines on one host, beside one", "way", *columns)
    with (
        workers.start(functools.partial(Engine, tiny), ENGINES) as engines,
        workers.start(functools.partial(Trainer, CASES[1], tiny), RANKS) as ranks,
        contextlib.ExitStack() as relays,
    ):
        for way in WAYS:
            urls = [url for url in engines.call("url", way) if url]
            if "relay" in way:
                urls = relays.enter_context(_relay(urls))
            ranks.call("connect", "tcp" if "relay" in way else "shm", urls, None, way)
        samples: dict[str, list[tuple[float, int]]] = {way: [] for way in WAYS}
        for ways in shuffled(WAYS, rounds):
            ranks.call("change")
            for way in ways:
                samples[way].append(sliced.seconds_and_bytes(ranks, way))
        for title, one, many in (("shm", *WAYS[:2]), ("tcp, to a relay", *WAYS[2:])):
            alone = statistics.median(seconds for seconds, _ in samples[one][WARM_UP:])
            together, moved = map(statistics.median, zip(*samples[many][WARM_UP:], strict=True))
            copies = len(set(engines.call("memory", many)))
            row(title, ms(alone), ms(together), f"{together / alone:.2f}", copies, mb(moved))
        ranks.call("close")
