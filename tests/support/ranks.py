"""Runs many cases under one torchrun launch, as starting the ranks takes longer than the cases.

`python -m torch.distributed.run ranks.py MODULE FOLDER FIRST` runs the functions in MODULE.CASES,
from number FIRST on, on every rank, and writes what became of each. MODULE.set_up_rank, if there is
one, picks the backend.
"""

import contextlib
import datetime
import faulthandler
import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch.distributed as dist

import weightsync


def adding_to(cases):
    """A decorator that adds a function to them, once for each tuple of its first arguments."""

    def case(*variants):
        def add(function):
            for variant in variants or [()]:
                name = "-".join([function.__name__, *map(str, variant)])
                cases[name] = functools.partial(function, *variant)
            return function

        return add

    return case


def launch(module, ranks, first, seconds):
    """Runs the cases from number `first` on, until one fails. Returns why each failed, or None."""
    cases = sys.modules[module]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--standalone", "--local-addr=127.0.0.1", __file__, module, folder, str(first)]
        paths = [str(Path(cases.__file__).parent), os.environ.get("PYTHONPATH", "")]
        settings = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        log = Path(folder, "log")  # a pipe would stay open for as long as any grandchild lives
        with (
            log.open("w") as out,
            subprocess.Popen(command, stdout=out, stderr=out, env=settings) as process,
        ):
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                process.terminate()
        paths = (Path(folder, f"{rank}.json") for rank in range(ranks))
        outcomes = [json.loads(path.read_text()) if path.exists() else {} for path in paths]
        printed = log.read_text(errors="replace")[-4000:]

    failures = {}
    for case in chosen(cases)[first:]:
        told = [outcome.get(case) for outcome in outcomes]
        if all(each == "passed" for each in told):
            failures[case] = None
            continue
        errors = [f"on rank {r}:\n{t}" for r, t in enumerate(told) if t not in (None, "passed")]
        return failures | {case: "\n".join(errors) or f"it never ended:\n{printed}"}
    if process.returncode != 0:
        return dict.fromkeys(failures, f"the ranks failed as they ended:\n{printed}")
    return failures


@functools.cache
def failures_of(module, ranks):
    """A failed case leaves the ranks out of step, so the cases after it get new ranks."""
    failures, deadline = {}, time.monotonic() + 550
    while len(failures) < len(chosen(sys.modules[module])) and time.monotonic() < deadline:
        failures |= launch(module, ranks, len(failures), deadline - time.monotonic())
    return failures


def assert_passes(module, ranks, case):
    failure = failures_of(module, ranks).get(case, "it did not run")
    assert failure is None, failure


def chosen(cases):
    return [name for name in cases.CASES if os.environ.get("ONLY_CASES", "") in name]


def from_rank_0(value):
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


@contextlib.contextmanager
def engine_on_rank_0(model, **options):
    """Gives all ranks the URL of a receiver for rank 0's model."""
    with contextlib.ExitStack() as stack:
        url = None
        if dist.get_rank() == 0:
            receiver = weightsync.Receiver(model, listen="127.0.0.1:0", **options)
            url = stack.enter_context(receiver).url
        yield from_rank_0(url)


def main(module, folder, first):
    warnings.filterwarnings("error", "weightsync")  # such as the slow way to read FSDP1
    cases = importlib.import_module(module)
    backend = cases.set_up_rank() if hasattr(cases, "set_up_rank") else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=60))
    outcomes = {}
    for index, name in enumerate(chosen(cases)[int(first) :]):
        try:
            faulthandler.dump_traceback_later(getattr(cases, "CASE_SECONDS", 300), exit=True)
            cases.CASES[name](Path(folder, str(index)))
            dist.barrier()
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
            raise  # the ranks are out of step
        finally:
            Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
