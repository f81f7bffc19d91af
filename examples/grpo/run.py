"""Starts an engine and train.py, kills the ranks midway, starts them again, and reports."""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import curve

COMMAND = str(Path(sys.executable).with_name("weightsync"))
# The tolerance for log-probabilities. fp32 rounding alone makes them differ by a few times 1e-5.
WIDEST_GAP = 1e-3
Step = dict[str, float]


@contextlib.contextmanager
def started(*command: object) -> Iterator["subprocess.Popen[str]"]:
    settings = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2))}
    with subprocess.Popen(
        [*map(str, command)], stdout=subprocess.PIPE, text=True, env=settings | dict(os.environ)
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def train(arguments: list[object], killed_after: int | None) -> Iterator[Step]:
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"
    script = Path(__file__).with_name("train.py")
    with started(*torchrun, "--local-addr=127.0.0.1", script, *arguments) as launcher:
        for line in launcher.stdout or ():
            if not line.startswith("{"):
                continue
            yield (step := json.loads(line))
            if step["step"] == killed_after:
                ranks = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text()
                for pid in (launcher.pid, *map(int, ranks.split())):
                    os.kill(pid, signal.SIGKILL)
                print("The ranks have been killed. The engine goes on serving.", flush=True)
                return
        if launcher.wait(60) != 0:
            sys.exit("The trainer has failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=40, help="a multiple of --save-every (40)")
    parser.add_argument("--save-every", type=int, default=5)
    parser.add_argument("--curve", type=Path, help="an SVG file to draw the reward in")
    given = parser.parse_args()
    if given.save_every < 1 or given.steps < 6 or given.steps % given.save_every:
        parser.error("--steps must be at least 6, and a multiple of --save-every")
    killed_after = given.steps // 2 + 2
    steps: dict[float, Step] = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        started(COMMAND, "serve", "--port=0", "--dtype=float32", "--", given.model) as engine,
    ):
        line = engine.stdout.readline() if engine.stdout else ""
        url = line.split()[-1] if line else sys.exit("The engine did not start.")
        arguments = [given.model, f"--engine={url}", f"--checkpoints={folder}"]
        arguments += [f"--steps={given.steps}", f"--save-every={given.save_every}"]
        for end in (killed_after, None):
            for step in train(arguments, end):
                again = "  (again, from the checkpoint)" if step["step"] in steps else ""
                steps[step["step"]] = step
                print(
                    f"step {step['step']:2}  reward {step['reward']:.2f}  gap {step['gap']:.0e}  "
                    f"sync {step['sync']:.2f} s of {step['seconds']:.1f} s{again}",
                    flush=True,
                )
        verify = [COMMAND, "verify", f"{folder}/step-{given.steps}", url]
        if subprocess.run(verify, timeout=600).returncode != 0:
            sys.exit("The last checkpoint is not what the engine serves.")

    rewards = [step["reward"] for step in steps.values()]
    quarter, gap = len(rewards) // 4, max(step["gap"] for step in steps.values())
    share = statistics.median(step["sync"] / step["seconds"] for step in steps.values())
    print(
        f"The reward went from {statistics.mean(rewards[:quarter]):.2f} in the first quarter to "
        f"{statistics.mean(rewards[-quarter:]):.2f} in the last. Syncing took {share:.1%} of a "
        f"step. Log-probabilities differed by {gap:.1e} at most."
    )
    if given.curve:
        given.curve.write_text(curve.drawn(rewards, killed_after))
    if not gap < WIDEST_GAP:
        sys.exit("That is more than rounding explains.")


if __name__ == "__main__":
    main()
