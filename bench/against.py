"""Times a steady publish beside that of another commit, which is installed in the given folder.

Each commit runs a trainer and an engine in a process of its own, and the two take turns. This file
imports weightsync late, once it is settled which commit's that is.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import time
from typing import Any

MODELS = ("135M", "135M with LoRA", "27,200 small tensors")


def _pair(name: str) -> tuple[Any, Any]:
    import torch

    from weightsync._commands.bench import scaling, workload

    if name == MODELS[2]:
        size = 2_720_000, 27_200
        return scaling._model(size, torch.float32), scaling._model(size, torch.bfloat16)
    model = workload.llama(False, torch.float32)
    if name == MODELS[1]:
        model = workload.with_lora(model, workload.Case(2, True))
    return model, workload.llama(False, torch.bfloat16)


def serve(name: str, folder: str) -> None:
    """For each line that it reads, publishes and prints the seconds and the engine's pause."""
    if folder:  # this checkout is installed through a finder of its own
        sys.meta_path[:] = [f for f in sys.meta_path if "weightsync" not in type(f).__module__]
        sys.path.insert(0, folder)
    import weightsync

    assert weightsync.__file__.startswith(folder)
    model, engine = _pair(name)
    with (
        weightsync.Receiver(engine, listen="127.0.0.1:0") as receiver,
        weightsync.Publisher(model, engines=receiver.url, transport="shm") as publisher,
    ):
        for step, _ in enumerate(sys.stdin):
            next(model.parameters()).data.add_(1e-3)
            start = time.perf_counter()
            report = publisher.publish(step).wait()
            print(time.perf_counter() - start, report.engines[0].pause_seconds, flush=True)


def compare(name: str, folder: str, rounds: int) -> None:
    from weightsync._commands.bench.rounds import medians
    from weightsync._commands.bench.tables import ms, row

    pauses: list[list[float]] = [[], []]

    def seconds_of(side: int) -> float:
        process = sides[side]
        assert process.stdin and process.stdout
        print(file=process.stdin, flush=True)
        seconds, pause = map(float, process.stdout.readline().split())
        pauses[side].append(pause)
        return seconds

    command = [sys.executable, __file__, "--serve", name]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*command, folder], **pipes) as theirs,
        subprocess.Popen([*command, ""], **pipes) as ours,
    ):
        sides = theirs, ours
        before, now = medians([functools.partial(seconds_of, side) for side in (0, 1)], rounds)
    row(name, ms(before), ms(now), f"{now / before:.2f}", *map(ms, map(statistics.median, pauses)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--serve", choices=MODELS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        return serve(given.serve, given.folder)
    from weightsync._commands.bench.tables import table

    columns = "that commit", "this one", "ratio", "its pause", "this one's"
    table("One rank over shm, from publish until serving", "model", *columns)
    for name in MODELS:
        compare(name, given.folder, given.rounds)


if __name__ == "__main__":
    main()
