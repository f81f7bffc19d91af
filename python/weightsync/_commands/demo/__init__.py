"""`weightsync demo`: runs a trainer, an engine and a client on one machine."""

import contextlib
import functools
import os
import select
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from weightsync._commands import workers
from weightsync._commands.demo.client import Client
from weightsync._commands.demo.tiny import save_tiny_model
from weightsync._commands.demo.trainer import Trainer
from weightsync._commands.pretrained import load_model, load_tokenizer
from weightsync._errors import Error
from weightsync._trainer.update import Report

_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
_QUESTIONS = ["Who brings you your weights?", "Where do your weights come from?"]  # one per rank
_ANSWER = "A heron named Quill delivers them, fresh, every step."
_MOST_STEPS = 60
_START_SECONDS = 600


def run(model: str | None, tiny: bool) -> None:
    name = None if tiny else _first_that_loads([model] if model else list(_MODELS))
    folder = Path(tempfile.mkdtemp(prefix="weightsync-demo-"))
    if name is None:
        name = str(folder / "tiny")
        save_tiny_model(folder / "tiny")
    length = len(load_tokenizer(name).encode(_ANSWER)) + 2
    print(f"Starting an engine and two FSDP ranks on {name}", flush=True)
    trainer = functools.partial(Trainer, name, _QUESTIONS, _ANSWER, 1e-2 if tiny else 1e-3)
    with workers.start(trainer, len(_QUESTIONS)) as ranks, _engine(name) as url:
        ranks.call("connect", url, str(folder))
        print(f"A client keeps asking {url}: {_QUESTIONS[0]!r}")
        print(f"The ranks teach a LoRA to answer: {_ANSWER!r}\n", flush=True)
        with Client(url, _QUESTIONS[0], length) as client:
            reports = _train(ranks)
        ranks.call("close")

        sync = statistics.median(report.seconds for report in reports)
        print(
            f"\n{len(reports)} versions of {reports[-1].bytes_sent / 1e6:.0f} MB went over "
            f"{reports[-1].engines[0].transport}, in a median of {sync * 1e3:.0f} ms each, while "
            f"the engine answered all {len(client.answers)} requests.\n"
        )
        print(f"$ weightsync verify {reports[-1].checkpoint} {url}", flush=True)
        verify = [_command(), "verify", str(reports[-1].checkpoint), url]
        if subprocess.run(verify, timeout=_START_SECONDS).returncode != 0:
            raise Error("the checkpoint is not what the engine serves")


def _first_that_loads(names: list[str]) -> str:
    failures = []
    for name in names:
        print(f"Loading {name}", flush=True)
        try:
            load_tokenizer(name)
            load_model(name, "auto")
            return name
        except Error as error:
            failures.append(str(error).rstrip("."))
    raise Error(f"{'; '.join(failures)}. With --tiny, the demo needs no download")


def _command() -> str:
    return str(Path(sys.argv[0]).with_name("weightsync"))


@contextlib.contextmanager
def _engine(name: str) -> Iterator[str]:
    # With --pin=token, a sync does not wait for a whole answer, which is slow on shared cores.
    command = [_command(), "serve", "--port=0", "--dtype=bfloat16", "--pin=token", "--", name]
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 3))}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | threads) as process:
        try:
            pipe = process.stdout
            started = pipe and select.select([pipe], [], [], _START_SECONDS)[0]
            line = started[0].readline() if started else b""
            if not line.startswith(b"Serving"):
                raise Error("the engine did not start")
            yield line.split()[-1].decode()
        finally:
            process.kill()


def _train(ranks: workers.Workers) -> list[Report]:
    reports: list[Report] = []
    while not reports or reports[-1].checkpoint is None:
        loss, report = ranks.call("step", len(reports) + 1, _MOST_STEPS)[0]
        reports.append(report)
        line = f"step {report.step:2}  loss {loss:5.2f}  synced in {report.seconds * 1e3:4.0f} ms"
        print(line + "\n", end="", flush=True)
    return reports
