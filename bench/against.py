"""Compares publish time and save stall with those of another commit, installed in a folder.

Each commit runs a trainer and an engine in its own process, and the two commits take turns. This
file imports weightsync late, after it has decided which commit to import.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

MODELS = ("135M", "135M with LoRA", "27,200 small tensors")


def _pair(name: str) -> tuple[Any, Any]:
    import torch

    from suite import scaling
    from weightsync._commands.bench import workload

    if name == MODELS[2]:
        size = 2_720_000, 27_200
        return scaling._model(size, torch.float32), scaling._model(size, torch.bfloat16)
    model = workload.llama(False, torch.float32)
    if name == MODELS[1]:
        model = workload.with_lora(model, workload.Case(2, True))
    return model, workload.llama(False, torch.bfloat16)


def _import_from(folder: str) -> None:
    if folder:  # remove the import hook of this checkout's editable install
        sys.meta_path[:] = [f for f in sys.meta_path if "weightsync" not in type(f).__module__]
        sys.path.insert(0, folder)
    import weightsync

    assert weightsync.__file__.startswith(folder)


def publish(name: str, transport: str) -> None:
    """For each line that it reads, publishes and prints the seconds and the engine's pause."""
    import weightsync

    model, engine = _pair(name)
    with (
        weightsync.Receiver(engine, listen="127.0.0.1:0") as receiver,
        weightsync.Publisher(model, engines=receiver.url, transport=transport) as publisher,
    ):
        for step, _ in enumerate(sys.stdin):
            next(model.parameters()).data.add_(1e-3)
            start = time.perf_counter()
            report = publisher.publish(step).wait()
            print(time.perf_counter() - start, report.engines[0].pause_seconds, flush=True)


def save(name: str) -> None:
    """For each line that it reads, saves with state, and prints the stall and the whole time."""
    import torch

    import weightsync

    model = _pair(name)[0]
    if name == MODELS[2]:
        model.requires_grad_()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    for each in trained:
        each.grad = torch.ones_like(each)
    optimizer.step()
    optimizer.zero_grad()
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = weightsync.Checkpoints(folder, every=1, keep_last=1, dtype=torch.bfloat16)
        with weightsync.Publisher(model, checkpoints=checkpoints) as publisher:
            for step, _ in enumerate(sys.stdin, 1):
                trained[0].data.add_(1e-3)
                start = time.perf_counter()
                update = publisher.publish(step, state={"optimizer": optimizer})
                stall = time.perf_counter() - start
                update.wait()
                print(stall, time.perf_counter() - start, flush=True)


def save_apart(name: str) -> None:
    """Like `save`, but saves only the weights, between two publishes to an engine."""
    import weightsync

    model, engine = _pair(name)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = weightsync.Checkpoints(folder, keep_last=1)
        with (
            weightsync.Receiver(engine, listen="127.0.0.1:0") as receiver,
            weightsync.Publisher(model, engines=receiver.url, checkpoints=checkpoints) as publisher,
        ):
            for step, _ in enumerate(sys.stdin, 1):
                next(model.parameters()).data.add_(1e-3)
                publisher.publish(step).wait()
                start = time.perf_counter()
                update = publisher.save(step)
                stall = time.perf_counter() - start
                update.wait()
                print(stall, time.perf_counter() - start, flush=True)


WORKS: dict[str, Callable[[str], None]] = {
    "shm": functools.partial(publish, transport="shm"),
    "tcp": functools.partial(publish, transport="tcp"),
    "save": save,
    "save-apart": save_apart,
}


def compare(work: str, name: str, folder: str, rounds: int) -> None:
    from weightsync._commands.bench.rounds import medians
    from weightsync._commands.bench.tables import ms, row

    others: list[list[float]] = [[], []]

    def seconds_of(side: int) -> float:
        process = sides[side]
        assert process.stdin and process.stdout
        print(file=process.stdin, flush=True)
        seconds, other = map(float, process.stdout.readline().split())
        others[side].append(other)
        return seconds

    command = [sys.executable, __file__, "--only", work, "--serve", name]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([*command, folder], **pipes) as theirs,
        subprocess.Popen([*command, ""], **pipes) as ours,
    ):
        sides = theirs, ours
        before, now = medians([functools.partial(seconds_of, side) for side in (0, 1)], rounds)
    row(name, ms(before), ms(now), f"{now / before:.2f}", *map(ms, map(statistics.median, others)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--only", choices=WORKS)
    parser.add_argument("--serve", choices=MODELS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        _import_from(given.folder)
        return WORKS[given.only](given.serve)
    from weightsync._commands.bench.tables import table

    titles = {
        "shm": ("One rank over shm, from publish until serving", "its pause"),
        "tcp": ("One rank over tcp, from publish until serving", "its pause"),
        "save": ("One rank with AdamW's state, the stall of a save", "its time until saved"),
        "save-apart": ("One rank over shm, the stall of a save alone", "its time until saved"),
    }
    for work in [given.only] if given.only else WORKS:
        title, other = titles[work]
        table(title, "model", "that commit", "this one", "ratio", other, "this one's")
        for name in MODELS:
            compare(work, name, given.folder, given.rounds)


if __name__ == "__main__":
    main()
