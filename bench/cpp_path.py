"""`./run bench cpp`: compares a LibTorch trainer and engine with the Python ones."""

import argparse
import contextlib
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from suite.processes import connect, processes
from weightsync._commands.bench import TRANSPORTS
from weightsync._commands.bench.rounds import WARM_UP, shuffled
from weightsync._commands.bench.tables import ms, row, table
from weightsync._commands.bench.workload import CASES, RANKS, Case, llama

PROGRAM = Path(__file__).parents[1] / "build/bench/weightsync_libtorch_bench"
COMMAND = Path(sys.executable).with_name("weightsync")


@contextlib.contextmanager
def programs(*argument_lists: Sequence[object]) -> Iterator[Callable[[str], list[str]]]:
    """Starts the programs. Yields a function that sends all a line and returns their answers."""
    with contextlib.ExitStack() as stack:
        started = []
        for arguments in argument_lists:
            command = [str(PROGRAM), *map(str, arguments)]
            process = subprocess.Popen(
                command, 1, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            started.append(stack.enter_context(process))
            stack.callback(process.kill)

        def say(line: str) -> list[str]:
            for process in started:
                print(line, file=process.stdin)
            answers = [process.stdout.readline() for process in started if process.stdout]
            if not all(answers):
                sys.exit(f"{PROGRAM.name} has ended")
            return [answer.strip() for answer in answers]

        yield say


def model_file(case: Case, tiny: bool, folder: Path) -> Path:
    with torch.device("meta"):
        model = llama(tiny, torch.float32)
    with (folder / "model.txt").open("w") as file:
        for name, parameter in model.named_parameters():
            print(name, 16 if case.lora and "_proj" in name else 0, *parameter.shape, file=file)
    return folder / "model.txt"


def compare(case: Case, tiny: bool, rounds: int) -> None:
    with processes(case, tiny) as (engine, ranks, folder), contextlib.ExitStack() as stack:
        for transport in TRANSPORTS:
            connect(engine, ranks, transport, folder)
        model = model_file(case, tiny, folder)
        urls = stack.enter_context(programs([model]))("urls")[0].split()
        say = stack.enter_context(programs(*([model, r, folder, *urls] for r in range(RANKS))))
        times: dict[tuple[str, bool], list[float]] = {
            (way, in_cpp): [] for way in TRANSPORTS for in_cpp in (False, True)
        }
        for order in shuffled(times, rounds):
            ranks.call("change")
            say("change")
            for way, in_cpp in order:
                seconds = say(way) if in_cpp else ranks.call("seconds_of", way, 0)
                times[way, in_cpp].append(max(map(float, seconds)))
        saved = say("save")[0]
        for url in urls:
            subprocess.run([COMMAND, "verify", saved, url], check=True, stdout=subprocess.DEVNULL)
    for way in TRANSPORTS:
        timed = list(zip(times[way, False], times[way, True], strict=True))[WARM_UP:]
        ratio = statistics.median(cpp / python for python, cpp in timed)
        medians = map(statistics.median, zip(*timed, strict=True))
        row(case, way, *map(ms, medians), f"{ratio:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="./run bench cpp", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tiny", action="store_true")
    given = parser.parse_args()
    if given.rounds < 1:
        parser.error("--rounds must be 1 or more")
    table("From publish until serving", "Python trainer", "transport", "Python", "C++", "ratio")
    for each in CASES:
        compare(each, given.tiny, given.rounds)
