"""Runs many cases in one launch of the ranks, as starting them takes longer than the cases.

`python -m torch.distributed.run ranks.py MODULE FOLDER FIRST` runs the functions in MODULE.CASES,
from number FIRST on, on every rank, and writes what became of each. MODULE.set_up_rank, if there is
one, picks the backend. Within `forking()`, a launch of two ranks does without torchrun, unless
MODULE.NEEDS_TORCHRUN is set.
"""

import contextlib
import datetime
import faulthandler
import functools
import gc
import importlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import weightsync
from fork_server import ForkServer

_fork_servers = None  # a list within `forking()`, which the first launch fills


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


@contextlib.contextmanager
def forking():
    """Keeps a fork server for each of two ranks, which saves the imports of every later launch.

    The ranks do not share a server, so that their hash seeds and random states differ, as they do
    under torchrun.
    """
    global _fork_servers
    _fork_servers = None if torch.cuda.is_available() else []  # CUDA does not survive a fork
    try:
        yield
    finally:
        close_fork_servers()
        _fork_servers = None


def close_fork_servers():
    while _fork_servers:
        _fork_servers.pop().close()


def run_forked(ranks, arguments, path, log, seconds):
    """Returns whether all ranks succeeded. Like torchrun, it ends them all once one has failed."""
    deadline = time.monotonic() + seconds
    _fork_servers.extend(ForkServer() for _ in range(ranks - len(_fork_servers)))
    running, statuses = list(_fork_servers), []
    settings = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    settings |= {"RANKS_STORE": log.with_name("store").as_uri(), "GLOO_SOCKET_IFNAME": "lo"}
    try:
        for rank, server in enumerate(running):
            own = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            server.start(arguments, settings | own, [path], log)
        while running and (left := deadline - time.monotonic()) > 0:
            for server in select.select(running, [], [], left)[0]:
                statuses.append(server.wait())
                running.remove(server)
            if any(statuses):  # the other ranks get some time to write their outcomes
                deadline = min(deadline, time.monotonic() + 5)
    finally:
        if running:  # this ends their scripts, and leaves no reply unread for the next launch
            close_fork_servers()
    return statuses == [0] * ranks


def run_with_torchrun(ranks, arguments, path, log, seconds):
    """Returns whether all ranks succeeded."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--standalone", "--local-addr=127.0.0.1", *arguments]
    paths = [str(path), os.environ.get("PYTHONPATH", "")]
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with (
        log.open("w") as out,
        subprocess.Popen(command, stdout=out, stderr=out, env=settings) as process,
    ):
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.terminate()
    return process.returncode == 0


def launch(module, ranks, first, seconds):
    """Runs the cases from number `first` on, until one fails. Returns why each failed, or None."""
    cases = sys.modules[module]
    forks = _fork_servers is not None and ranks == 2 and not getattr(cases, "NEEDS_TORCHRUN", False)
    run = run_forked if forks else run_with_torchrun
    with tempfile.TemporaryDirectory() as folder:
        arguments = [__file__, module, folder, str(first)]
        log = Path(folder, "log")  # a pipe would stay open for as long as any grandchild lives
        succeeded = run(ranks, arguments, Path(cases.__file__).parent, log, seconds)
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
    if not succeeded:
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
    gc.disable()  # collections would scan the imported modules' objects again and again
    cases = importlib.import_module(module)
    gc.freeze()
    gc.enable()
    backend = cases.set_up_rank() if hasattr(cases, "set_up_rank") else "gloo"
    dist.init_process_group(
        backend,
        os.environ.get("RANKS_STORE", "env://"),
        timeout=datetime.timedelta(seconds=60),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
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
