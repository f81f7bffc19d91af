"""`weightsync bench`. docs/performance.md has the method and the figures."""

import contextlib
import functools
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from weightsync import _native
from weightsync._commands import workers
from weightsync._commands.bench import (
    delta,
    fleet,
    kernel,
    on_gpu,
    peers,
    saves,
    scaling,
    sliced,
    variants,
)
from weightsync._commands.bench.engine import Engine
from weightsync._commands.bench.rounds import WARM_UP, shuffled
from weightsync._commands.bench.tables import mb, ms, row, table
from weightsync._commands.bench.trainer import Trainer
from weightsync._commands.bench.workload import CASES, RANKS, Case, llama
from weightsync._commands.workers import Workers

TRANSPORTS = ("shm", "tcp")


def describe_run(tiny: bool, rounds: int) -> int:
    """Returns the number of parameters."""
    with torch.device("meta"):
        elements = llama(tiny, torch.bfloat16).num_parameters()
    print(
        f"{elements / 1e6:.1f} M parameters, {RANKS} fp32 ranks, a bf16 engine. "
        f"{len(os.sched_getaffinity(0))} CPUs with {_native.instruction_sets()[0]}, "
        f"torch {torch.__version__}. Medians of {rounds} shuffled rounds."
    )
    return int(elements)


def run(only: str | None, rounds: int, tiny: bool, gpu: bool) -> None:
    if gpu:
        return on_gpu.run(rounds, tiny)
    elements = describe_run(tiny, rounds)
    if only in (None, "sync"):
        _sync(tiny, rounds, elements)
    if only in (None, "peers"):
        peers.run(tiny, rounds, elements, {})
    if only in (None, "scaling"):
        scaling.run(rounds, elements)
    if only in (None, "delta"):
        delta.run(tiny, rounds)
    if only in (None, "slices"):
        _slices(tiny, rounds)
    if only in (None, "fleet"):
        fleet.run(tiny, rounds)
    if only in (None, "variants"):
        variants.run(tiny, rounds)
    if only in (None, "colocated"):
        _colocated(tiny, rounds)
    if only in (None, "saves"):
        saves.run(tiny, rounds)
    if only in (None, "pause"):
        _pause(tiny, 10 * rounds)
    if only in (None, "memory"):
        _memory(tiny, 2 * elements)
    if only in (None, "kernel"):
        _kernel(tiny, rounds)


@contextlib.contextmanager
def processes(case: Case, tiny: bool) -> Iterator[tuple[Workers, Workers, Path]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        workers.start(functools.partial(Engine, tiny), 1) as engine,
        workers.start(functools.partial(Trainer, case, tiny), RANKS) as ranks,
    ):
        yield engine, ranks, Path(folder)
        ranks.call("close")


def connect(engine: Workers, ranks: Workers, transport: str, folder: Path) -> None:
    ranks.call("connect", transport, *engine.call("url", transport), folder / transport)


def _sync(tiny: bool, rounds: int, elements: int) -> None:
    table(
        "From publish until serving", "trainer", "loop", "shm", "faster", "tcp", "faster", "floor"
    )
    for case in CASES:
        times: dict[str, list[float]] = {way: [] for way in ("loop", *TRANSPORTS, "floor")}
        with processes(case, tiny) as (engine, ranks, folder):
            store = str(folder / "store")
            ranks.call("connect_loop", *engine.call("listen_for_loop", store), store)
            for transport in TRANSPORTS:
                connect(engine, ranks, transport, folder)
            for ways in shuffled(times, rounds):
                ranks.call("change")
                for way in ways:
                    times[way].append(max(ranks.call("seconds_of", way, elements)))
            engine.call("require_agreement")
        loop, shm, tcp, floor = (statistics.median(each[WARM_UP:]) for each in times.values())
        ratios = f"{loop / shm:.1f}x", f"{loop / tcp:.1f}x"
        row(case, ms(loop), ms(shm), ratios[0], ms(tcp), ratios[1], ms(floor))


def _slices(tiny: bool, rounds: int) -> None:
    title = f"{sliced.WORKERS} workers with slices, beside one engine with whole tensors"
    table(title, "transport", "whole", "sliced", "their slots", "over loopback", "ratio")
    with (
        workers.start(functools.partial(sliced.SlicedWorker, tiny), sliced.WORKERS) as engine,
        processes(CASES[1], tiny) as (whole, ranks, folder),
    ):
        held = sum(engine.call("slot_bytes"))
        for transport in TRANSPORTS:
            connect(whole, ranks, transport, folder)
            ranks.call("connect", transport, engine.call("url", transport)[0], folder, "sliced")
            samples = []
            for ways in shuffled((transport, "sliced"), rounds):
                ranks.call("change")
                found = {way: sliced.seconds_and_bytes(ranks, way) for way in ways}
                samples.append((found[transport][0], *found["sliced"]))
            alone, together, moved = map(statistics.median, zip(*samples[WARM_UP:], strict=True))
            wire = (mb(moved), f"{moved / held:.3f}") if transport == "tcp" else ("", "")
            row(transport, ms(alone), ms(together), mb(held), *wire)


def _colocated(tiny: bool, rounds: int) -> None:
    columns = "time", "with a snapshot", "a rank's peak", "after release"
    table("With snapshot=False", "trainer", "engine", *columns)
    for case in (CASES[0], CASES[-1]):
        with processes(case, tiny) as (engine, ranks, folder):
            ranks.call("build_own_engine", tiny)
            for way in (*TRANSPORTS, "own loader"):
                url = engine.call("url", way)[0] if way in TRANSPORTS else None
                before = ranks.call("baseline")
                ranks.call("connect_without_snapshot", way, url)
                lean = _median_seconds(ranks, way, rounds)
                peak = _most_above(ranks.call("peak"), before)
                ranks.call("release", way)
                kept = _most_above(ranks.call("baseline"), before)
                ranks.call("close")
                usual = ""
                if url:
                    connect(engine, ranks, way, folder)
                    usual = ms(_median_seconds(ranks, way, rounds))
                    ranks.call("close")
                row(case, way, ms(lean), usual, mb(peak), mb(max(kept, 0)))


def _median_seconds(ranks: Workers, way: str, rounds: int) -> float:
    times = []
    for _ in range(WARM_UP + rounds):
        ranks.call("change")
        times.append(max(ranks.call("seconds_of", way, 0)))
    return float(statistics.median(times[WARM_UP:]))


def _publish(ranks: Workers, transport: str, versions: int, save: bool = False) -> list[float]:
    """Returns the engine's pauses."""
    pauses = []
    for _ in range(versions):
        ranks.call("change")
        pauses.append(ranks.call("publish", transport, save)[0].engines[0].pause_seconds)
    return pauses


def _pause(tiny: bool, flips: int) -> None:
    title = f"The engine's pause in {flips} flips, with two requests decoding"
    table(title, "transport", "median", "90th percentile", "longest")
    with processes(CASES[-1], tiny) as (engine, ranks, folder):
        for transport in TRANSPORTS:
            connect(engine, ranks, transport, folder)
            engine.call("start_requests", transport, 2)
            pauses = sorted(_publish(ranks, transport, flips))
            engine.call("stop_requests")
            row(transport, *(ms(pauses[i]) for i in (flips // 2, flips * 9 // 10, -1)))


def _memory(tiny: bool, snapshot: int) -> None:
    title = f"A rank's extra memory at its peak. Its share of a snapshot is {mb(snapshot / RANKS)}"
    growths = ("rank, 5 to 200 versions", "engine, 5 to 200 versions")
    table(title, "trainer", "transport", "publishing", "saving every version", *growths)
    for case in (CASES[0], CASES[-1]):
        for transport in TRANSPORTS:
            with processes(case, tiny) as (engine, ranks, folder):
                before = ranks.call("baseline")
                connect(engine, ranks, transport, folder)
                _publish(ranks, transport, 5)
                early = ranks.call("resident"), engine.call("resident")
                _publish(ranks, transport, 195)
                late = ranks.call("resident"), engine.call("resident")
                peaks = [_most_above(ranks.call("peak"), before)]
                _publish(ranks, transport, 5, save=True)
                peaks.append(_most_above(ranks.call("peak"), before))
            growth = (f"{each / 1e6:+.1f} MB" for each in map(_most_above, late, early))
            row(case, transport, *map(mb, peaks), *growth)


def _most_above(now: list[int], before: list[int]) -> int:
    return max(a - b for a, b in zip(now, before, strict=True))


def _kernel(tiny: bool, rounds: int) -> None:
    table("Merging LoRA and casting, on one thread", "rank", "ATen", "fused kernel", "faster")
    for rank in (16, 128):
        theirs, ours = kernel.measure(tiny, rank, rounds)
        row(rank, ms(theirs), ms(ours), f"{theirs / ours:.1f}x")
