"""Runs many cases under one torchrun launch, as starting the ranks takes longer than the cases.

`python -m torch.distributed.run ranks.py MODULE FOLDER` runs each function in MODULE.CASES on
every rank, and writes what became of it. MODULE.set_up_rank, if there is one, picks the backend.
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


@functools.cache
def launch(module, ranks):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--standalone", "--local-addr=127.0.0.1", __file__, module, folder]
        cases = sys.modules[module]
        paths = [str(Path(cases.__file__).parent), os.environ.get("PYTHONPATH", "")]
        settings = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        log = Path(folder, "log")  # a pipe would stay open for as long as any grandchild lives
        with (
            log.open("w") as out,
            subprocess.Popen(command, stdout=out, stderr=out, env=settings) as process,
        ):
            try:
                process.wait(550)
            except subprocess.TimeoutExpired:
                process.terminate()
        paths = (Path(folder, f"{rank}.json") for rank in range(ranks))
        outcomes = [json.loads(path.read_text()) if path.exists() else {} for path in paths]
        return process.returncode, log.read_text(errors="replace"), outcomes


def assert_passes(module, ranks, case):
    status, log, outcomes = launch(module, ranks)
    for rank, outcome in enumerate(outcomes):
        assert outcome.get(case, "") in ("", "passed"), f"on rank {rank}:\n{outcome[case]}"
    assert all(case in outcome for outcome in outcomes), f"it never ended:\n{log[-4000:]}"
    assert status == 0 or any(set(each.values()) != {"passed"} for each in outcomes), log[-4000:]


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


def main(module, folder):
    warnings.filterwarnings("error", "weightsync")  # such as the slow way to read FSDP1
    cases = importlib.import_module(module)
    backend = cases.set_up_rank() if hasattr(cases, "set_up_rank") else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=60))
    outcomes = {}
    for index, (name, case) in enumerate(cases.CASES.items()):
        if os.environ.get("ONLY_CASES", "") not in name:
            continue
        try:
            faulthandler.dump_traceback_later(getattr(cases, "CASE_SECONDS", 300), exit=True)
            case(Path(folder, str(index)))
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
