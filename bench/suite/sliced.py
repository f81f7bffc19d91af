"""Compares a tensor-parallel engine with an engine that holds whole tensors."""

import functools
import statistics
from pathlib import Path

import torch
import torch.distributed as dist

from suite import memory
from suite.processes import connect, processes
from weightsync import Receiver, Slot
from weightsync._commands import workers
from weightsync._commands.bench import TRANSPORTS
from weightsync._commands.bench.rounds import WARM_UP, shuffled
from weightsync._commands.bench.tables import mb, ms, row, table
from weightsync._commands.bench.workload import CASES, llama
from weightsync._commands.workers import Workers

WORKERS = 4


class SlicedWorker:
    def __init__(self, tiny: bool) -> None:
        with torch.device("meta"):
            model = llama(tiny, torch.bfloat16)
        heads = model.config.num_key_value_heads
        self._slots = [_slot(name, p.shape, heads) for name, p in model.named_parameters()]
        self._receiver = Receiver(self._slots, listen="127.0.0.1:0", workers=dist.group.WORLD)
        self._before = memory.baseline()

    def url(self, _transport: str) -> str | None:
        return self._receiver.url

    def slot_bytes(self) -> int:
        return sum(slot.tensor.nbytes for slot in self._slots)

    def overhead(self) -> int:
        """Returns the peak's growth beyond a second copy, without the trainer's mapped snapshot."""
        return memory.peak() - self._before - memory.shared() - self.slot_bytes()


def _slot(name: str, shape: torch.Size, kv_heads: int) -> Slot:
    """Returns this worker's slice. A KV head is never split, so some heads are replicated."""
    parts = kv_heads if "k_proj" in name or "v_proj" in name else 1 if "norm" in name else WORKERS
    dim = 1 if "o_proj" in name or "down_proj" in name else 0
    extents, offsets = list(shape), [0] * len(shape)
    extents[dim] //= parts
    offsets[dim] = dist.get_rank() * parts // WORKERS * extents[dim]
    return Slot(name, torch.zeros(extents, dtype=torch.bfloat16), shape=shape, offsets=offsets)


def seconds_and_bytes(ranks: Workers, way: str) -> tuple[float, int]:
    """Returns one version's time, and the bytes that crossed the loopback interface meanwhile."""
    before = _loopback_bytes()
    return max(ranks.call("seconds_of", way, 0)), _loopback_bytes() - before


def _loopback_bytes() -> int:
    """Returns the interface's total traffic, including headers and other processes."""
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line[line.index(":") + 1 :].split()[0]) for line in lines if " lo:" in line)


def run(tiny: bool, rounds: int) -> None:
    title = f"{WORKERS} workers with slices, beside one engine with whole tensors"
    columns = "whole", "sliced", "their slots", "a worker's overhead", "over loopback", "ratio"
    table(title, "transport", *columns)
    for transport in TRANSPORTS:
        with (
            workers.start(functools.partial(SlicedWorker, tiny), WORKERS) as engine,
            processes(CASES[1], tiny) as (whole, ranks, folder),
        ):
            held = sum(engine.call("slot_bytes"))
            connect(whole, ranks, transport, folder)
            ranks.call("connect", transport, engine.call("url", transport)[0], folder, "sliced")
            samples = []
            for ways in shuffled((transport, "sliced"), rounds):
                ranks.call("change")
                found = {way: seconds_and_bytes(ranks, way) for way in ways}
                samples.append((found[transport][0], *found["sliced"]))
            alone, together, moved = map(statistics.median, zip(*samples[WARM_UP:], strict=True))
            wire = (mb(moved), f"{moved / held:.3f}") if transport == "tcp" else ("", "")
            overhead = max(engine.call("overhead"))
            row(transport, ms(alone), ms(together), mb(held), mb(overhead), *wire)
