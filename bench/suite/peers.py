"""Compares full versions with the best that Gloo or files can do, and with lower bounds.

None of these alternatives (the peers) gathers: each rank sends its own shards to its own thread in
the engine.
"""

import functools
import os
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist

from weightsync import Error, Receiver
from weightsync._commands import workers
from weightsync._commands.bench import loop, trainer
from weightsync._commands.bench.rounds import WARM_UP, shuffled
from weightsync._commands.bench.tables import ms, row, table
from weightsync._commands.bench.workload import CASES, RANKS, llama

HALF = torch.bfloat16
BUCKET = 4 << 20  # elements
PEERS = ("gloo", "file", "socket")  # "socket" moves bytes, but loads no weights
TRANSPORTS = ("shm", "tcp")
FLOORS = ("floor", "cast and socket")
TITLES = {
    "shm": "weightsync, shared memory",
    "tcp": "weightsync, TCP",
    "gloo": "Gloo, in pipelined buckets",
    "file": "a safetensors file in RAM",
    "torchstore": "torchstore",
    "loop": "the usual loop",
    "floor": "a bare cast",
    "cast and socket": "a bare cast, then a bare socket",
}

Bucket = list[torch.Tensor]


def _buckets(shards: list[torch.Tensor]) -> list[Bucket]:
    buckets: list[Bucket] = [[]]
    for part in (part for shard in shards for part in shard.view(-1).split(BUCKET)):
        if sum(map(len, buckets[-1])) + len(part) > BUCKET:
            buckets.append([])
        buckets[-1].append(part)
    return buckets


class _End:
    """One end of the link between a rank and the engine."""

    def __init__(self, shards: list[torch.Tensor], folder: Path, rank: int, side: int) -> None:
        self.shards, self.buckets = shards, _buckets(shards)
        self.file = folder / f"{rank}.safetensors"
        self.group = loop.pair(str(folder / f"store-{rank}"), side)
        self.bare = memoryview(bytearray(b"\1") * (2 * sum(map(torch.numel, shards))))
        self._buffers = torch.zeros(2, BUCKET, dtype=HALF)

    def flat(self, number: int) -> torch.Tensor:
        return self._buffers[number % 2, : sum(map(len, self.buckets[number]))]

    def pairs(self, number: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        bucket = self.buckets[number]
        return zip(self.flat(number).split([*map(len, bucket)]), bucket, strict=True)

    def agree_on(self, number: int) -> int:
        told = torch.tensor([number])
        self.group.broadcast(told, 0).wait()
        return int(told)


class Engine:
    def __init__(self, tiny: bool) -> None:
        self._models = {way: llama(tiny, HALF) for way in (*TRANSPORTS, *PEERS[:2], "loop")}

    def url(self, way: str) -> str | None:
        return Receiver(self._models[way], listen="127.0.0.1:0").url

    def listen_for_loop(self, store: str) -> int:
        return loop.listen(self._models["loop"], store)

    def listen(self, way: str, folder: Path, rank: int) -> int:
        door = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._serve, args=[way, folder, rank, door], daemon=True).start()
        return int(door.getsockname()[1])

    def _serve(self, way: str, folder: Path, rank: int, door: socket.socket) -> None:
        model = self._models.get(way, self._models["file"])
        end = _End([p.detach().chunk(RANKS)[rank] for p in model.parameters()], folder, rank, 1)
        connection = door.accept()[0]
        while end.agree_on(0):
            if way == "gloo":
                self._take_buckets(end)
            elif way == "file":
                for name, tensor in safetensors.torch.load_file(end.file).items():
                    end.shards[int(name)].copy_(tensor)
            else:
                connection.recv_into(end.bare, len(end.bare), socket.MSG_WAITALL)
            end.group.barrier().wait()

    def _take_buckets(self, end: _End) -> None:
        arriving = end.group.broadcast(end.flat(0), 0)
        for number in range(len(end.buckets)):
            arriving.wait()
            if number + 1 < len(end.buckets):
                arriving = end.group.broadcast(end.flat(number + 1), 0)
            for packed, part in end.pairs(number):
                part.copy_(packed)

    def require_agreement(self) -> None:
        first, *others = ([*model.parameters()] for model in self._models.values())
        if not all(all(map(torch.equal, first, other)) for other in others):
            raise Error("the ways have brought different weights")


class Trainer(trainer.Trainer):
    def __init__(self, tiny: bool) -> None:
        super().__init__(CASES[1], tiny)
        self._shards = [each.detach().to_local() for each in self._model.parameters()]
        self._cast = {str(i): each.to(HALF) for i, each in enumerate(self._shards)}
        self._ends: dict[str, tuple[_End, socket.socket]] = {}

    def dial(self, way: str, folder: Path, ports: list[int]) -> None:
        end = _End(self._shards, folder, dist.get_rank(), 0)
        self._ends[way] = end, socket.create_connection(("127.0.0.1", ports[dist.get_rank()]))

    def seconds_of(self, way: str, elements: int) -> float:
        if way not in self._ends:
            return super().seconds_of(way, elements)
        end, connection = self._ends[way]
        dist.barrier()
        start = time.perf_counter()
        if way == "file":
            for cast, shard in zip(self._cast.values(), self._shards, strict=True):
                cast.copy_(shard)
            safetensors.torch.save_file(self._cast, end.file)
        end.agree_on(1)
        if way == "gloo":
            self._send_buckets(end)
        elif way == "socket":
            connection.sendall(end.bare)
        end.group.barrier().wait()
        seconds = time.perf_counter() - start
        end.file.unlink(missing_ok=True)
        return seconds

    def _send_buckets(self, end: _End) -> None:
        leaving: list[Any] = []
        for number in range(len(end.buckets)):
            if number >= 2:
                leaving[number - 2].wait()
            for packed, part in end.pairs(number):
                packed.copy_(part)
            leaving.append(end.group.broadcast(end.flat(number), 0))
        for each in leaving[-2:]:
            each.wait()

    def close(self) -> None:
        super().close()
        for end, _ in self._ends.values():
            end.agree_on(0)


def run(
    tiny: bool, rounds: int, elements: int, others: Mapping[str, Callable[[], float]]
) -> dict[str, float]:
    """Returns each method's median time. Each function in `others` times one more method."""
    ways = *TRANSPORTS, "floor", *PEERS, *others, "loop"
    times: dict[str, list[float]] = {way: [] for way in ways}
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as ram,
        workers.start(functools.partial(Engine, tiny), 1) as engine,
        workers.start(functools.partial(Trainer, tiny), RANKS) as ranks,
    ):
        for transport in TRANSPORTS:
            ranks.call("connect", transport, *engine.call("url", transport), None)
        for way in PEERS:
            (folder := Path(ram, way)).mkdir()
            ports = [engine.call("listen", way, folder, rank)[0] for rank in range(RANKS)]
            ranks.call("dial", way, folder, ports)
        store = str(Path(ram, "store"))
        ranks.call("connect_loop", *engine.call("listen_for_loop", store), store)
        for order in shuffled(ways, rounds):
            ranks.call("change")
            for way in order:
                times[way].append(
                    others[way]() if way in others else max(ranks.call("seconds_of", way, elements))
                )
        engine.call("require_agreement")
        ranks.call("close")
    of = {way: statistics.median(seconds[WARM_UP:]) for way, seconds in times.items()}
    of["cast and socket"] = of["floor"] + of["socket"]
    table("All values changed, on FSDP2", "way", "time", "of shm's", "of tcp's")
    of = {way: of[way] for way in TITLES if way in of}
    for way, median in of.items():
        row(TITLES[way], ms(median), *(f"{median / of[ours]:.2f}" for ours in TRANSPORTS))
    return of
