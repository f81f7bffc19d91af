"""`./run bench targets`: the targets of docs/performance.md, and the README's chart."""

import argparse
import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import chart
from suite import delta, peers, scaling
from weightsync import Error
from weightsync._commands.bench import describe_run
from weightsync._commands.bench.tables import row, table

HERE = Path(__file__).parent
TIMEOUT = 300  # seconds


@contextlib.contextmanager
def torchstore(environment: Path, elements: int) -> Iterator[Callable[[], float]]:
    """Starts torchstore, and yields a function that times one version."""
    ours, theirs = os.pipe()
    with tempfile.TemporaryFile("w+") as log, open(ours) as answers:
        peer = subprocess.Popen(
            [environment / "bin/python", HERE / "torchstore_peer.py", str(theirs), str(elements)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ
            | {"LD_LIBRARY_PATH": str(environment / "lib"), "TORCHSTORE_RDMA_ENABLED": "0"},
            bufsize=0,
            pass_fds=[theirs],
            start_new_session=True,  # its actors can outlive it
        )
        os.close(theirs)

        def seconds() -> float:
            assert peer.stdin is not None
            with contextlib.suppress(BrokenPipeError):
                peer.stdin.write(b"\n")
            if select.select([answers], [], [], TIMEOUT)[0] and (line := answers.readline()):
                return float(line)
            log.seek(0)
            raise Error(f"torchstore has failed: {log.read()[-1000:]}")

        try:
            yield seconds
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(peer.pid, signal.SIGKILL)
            peer.wait(TIMEOUT)


def target(what: str, found: float, *, least: float = 0, most: float = float("inf")) -> None:
    aim = f"at least {least:g}" if least else f"at most {most:g}"
    row(what, f"{found:.3g}", aim, "yes" if least <= found <= most else "**no**")


def targets(of: dict[str, float], sizes: list[float], rates: list[delta.Medians]) -> None:
    near = min(rates, key=lambda each: abs(each["changed"] - 0.01))
    share, ratios = f"{near['changed']:.2%} changed", delta.ratios(near)
    best = min(of[way] for way in ("gloo", "file", "torchstore") if way in of)
    table("The targets", "ratio", "measured", "aim", "met")
    target("`shm`, of a bare cast", of["shm"] / of["floor"], most=1.8)
    target("`tcp`, of a bare cast and a bare socket", of["tcp"] / of["cast and socket"], most=1.1)
    target("the best alternative, of `shm`", best / of["shm"], least=3)
    target("the best alternative, of `tcp`", best / of["tcp"], least=1)
    target("bucketed Gloo, of `shm`", of["gloo"] / of["shm"], least=3.3)
    target("bucketed Gloo, of `tcp`", of["gloo"] / of["tcp"], least=1.4)
    target(f"a full version's size, of a delta's at {share}", ratios.full, least=130)
    target("XOR with zstd, of that delta", ratios.zstd, least=1.7)
    target("the capture that finds it, of a plain one", ratios.capture, most=2)
    target("a full version over 1 Gbit/s, of that delta", delta.gain(near, delta.SLOW), least=25)
    target("its pause `in_place`, of a full copy's", ratios.pause, most=1)
    worst = max(delta.regret(each, link) for each in rates for link in delta.LINKS)
    target('`"auto"` at its worst, of the better choice', worst, most=1.1)
    target("ten times the parameters", sizes[1] / sizes[0], most=11)
    target("a hundred times the tensors", sizes[2] / sizes[0], most=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="for each median (11)")
    parser.add_argument("--tiny", action="store_true", help="a small model, to see that it runs")
    parser.add_argument("--chart", type=Path, default=HERE.parent / "docs/speed.svg")
    parser.add_argument("--torchstore", type=Path, help="a virtual environment that has it")
    given = parser.parse_args()
    elements = describe_run(given.tiny, given.rounds)
    with contextlib.ExitStack() as stack:
        others = {}
        if given.torchstore:
            others["torchstore"] = stack.enter_context(torchstore(given.torchstore, elements))
        times = peers.run(given.tiny, given.rounds, elements, others)
    ways = [way for way in times if way not in peers.FLOORS]
    given.chart.write_text(
        chart.bars(
            f"From publish until serving: {elements / 1e6:.0f}M parameters, two CPU ranks",
            [chart.Bar(peers.TITLES[way], times[way], way in peers.TRANSPORTS) for way in ways],
        )
    )
    targets(times, scaling.run(given.rounds, elements), delta.run(given.tiny, given.rounds))


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(str(error))
