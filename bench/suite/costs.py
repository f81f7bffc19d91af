"""Measures a sync's other costs: the engine's pause, and memory with and without a snapshot."""

import statistics

from suite.processes import connect, processes
from weightsync._commands.bench import TRANSPORTS
from weightsync._commands.bench.rounds import WARM_UP
from weightsync._commands.bench.tables import mb, ms, row, table
from weightsync._commands.bench.workload import CASES, RANKS
from weightsync._commands.workers import Workers


def colocated(tiny: bool, rounds: int) -> None:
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


def pause(tiny: bool, flips: int) -> None:
    title = f"The engine's pause in {flips} flips, with two requests decoding"
    table(title, "transport", "median", "90th percentile", "longest")
    with processes(CASES[-1], tiny) as (engine, ranks, folder):
        for transport in TRANSPORTS:
            connect(engine, ranks, transport, folder)
            engine.call("start_requests", transport, 2)
            pauses = sorted(_publish(ranks, transport, flips))
            engine.call("stop_requests")
            row(transport, *(ms(pauses[i]) for i in (flips // 2, flips * 9 // 10, -1)))


def memory(tiny: bool, snapshot: int) -> None:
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
