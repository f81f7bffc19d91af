"""`weightsync bench`: compares a sync with the per-tensor broadcast loop that it replaces."""

import functools
import os
import statistics
import tempfile

import torch

from weightsync import _native
from weightsync._commands import workers
from weightsync._commands.bench.engine import Engine
from weightsync._commands.bench.rounds import WARM_UP, shuffled
from weightsync._commands.bench.tables import ms, row, table
from weightsync._commands.bench.trainer import Trainer
from weightsync._commands.bench.workload import CASES, RANKS, llama

TRANSPORTS = ("shm", "tcp")


def describe_run(tiny: bool, rounds: int) -> int:
    """Prints the benchmark's setup, and returns the number of parameters."""
    with torch.device("meta"):
        elements = llama(tiny, torch.bfloat16).num_parameters()
    print(
        f"{elements / 1e6:.1f} M parameters, {RANKS} fp32 ranks, a bf16 engine. "
        f"{len(os.sched_getaffinity(0))} CPUs with {_native.instruction_sets()[0]}, "
        f"torch {torch.__version__}. Medians of {rounds} shuffled rounds."
    )
    return int(elements)


def run(rounds: int, tiny: bool) -> None:
    compare_with_loop(tiny, rounds, describe_run(tiny, rounds))


def compare_with_loop(tiny: bool, rounds: int, elements: int) -> None:
    table(
        "From publish until serving", "trainer", "loop", "shm", "faster", "tcp", "faster", "floor"
    )
    for case in CASES:
        times: dict[str, list[float]] = {way: [] for way in ("loop", *TRANSPORTS, "floor")}
        with (
            tempfile.TemporaryDirectory() as folder,
            workers.start(functools.partial(Engine, tiny), 1) as engine,
            workers.start(functools.partial(Trainer, case, tiny), RANKS) as ranks,
        ):
            store = os.path.join(folder, "store")
            ranks.call("connect_loop", *engine.call("listen_for_loop", store), store)
            for transport in TRANSPORTS:
                ranks.call("connect", transport, *engine.call("url", transport), None)
            for ways in shuffled(times, rounds):
                ranks.call("change")
                for way in ways:
                    times[way].append(max(ranks.call("seconds_of", way, elements)))
            engine.call("require_agreement")
            ranks.call("close")
        loop, shm, tcp, floor = (statistics.median(each[WARM_UP:]) for each in times.values())
        ratios = f"{loop / shm:.1f}x", f"{loop / tcp:.1f}x"
        row(case, ms(loop), ms(shm), ratios[0], ms(tcp), ratios[1], ms(floor))
