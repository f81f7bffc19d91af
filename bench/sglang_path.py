"""Compares a sync through our SGLang plugin with each of SGLang's own ways."""

import argparse
import functools
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import engine_rounds
from engine_rounds import Times
from servers import ADMIN_KEY, serving_sglang
from weightsync._commands.bench.tables import row, table
from weightsync._model.tensors import UNKNOWN
from weightsync._native import Deadline, TensorInfo
from weightsync._trainer.sglang_session import Session, Settings

SECONDS = 600


def by_folder(sglang: Any, model: Any, folder: Path) -> Times:
    """The folder is in RAM."""
    start = time.perf_counter()
    model.save_pretrained(folder, state_dict=engine_rounds.cast_of(model))
    saved = time.perf_counter()
    sglang.ask("/update_weights_from_disk", {"model_path": str(folder)})
    return time.perf_counter() - start, time.perf_counter() - saved


def session_for(sglang: Any, model: Any, route: str) -> Session:
    size = sum(each.numel() * 2 for each in model.parameters())
    settings = Settings("127.0.0.1", int(sglang.url.split(":")[2]), route, 2, True, -1, size)

    def ask(path: str, body: str, deadline: Deadline) -> None:
        request = json.loads(body)
        # The update flushes the cache. On a CPU, /flush_cache would also run a garbage collection.
        if "flush_cache" in request:
            request["flush_cache"] = True
        with sglang.open(path, request) as answer:
            answer.read()

    return Session(ask, settings, Deadline.after(SECONDS))


def by_session(sglang: Any, model: Any, session: Session) -> Times:
    """The model is cast before the pause, and goes in one bucket."""
    start, cast = time.perf_counter(), engine_rounds.cast_of(model)
    bucket = [
        (TensorInfo([name], each.shape, "BF16", UNKNOWN), each.data_ptr())
        for name, each in cast.items()
    ]
    # While SGLang is paused and keeps the cores busy, torch's threads wait for each other.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    paused, deadline = time.perf_counter(), Deadline.after(SECONDS)
    sglang.ask("/pause_generation", {"mode": "retract"})
    session.start(deadline)
    session.send(bucket, deadline)
    session.finish(deadline)
    sglang.ask("/continue_generation", {"torch_empty_cache": False})
    torch.set_num_threads(threads)
    return time.perf_counter() - start, time.perf_counter() - paused


def memory_of(sglang: Any) -> list[list[int]]:
    def resident(process: int) -> int:
        pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE")

    return [[each["bytes"], resident(each["process"])] for each in sglang.workers()]


def main(rounds: int) -> None:
    model = engine_rounds.trainer_for_two_workers()
    flags = "--tp-size=2", "--skip-tokenizer-init", "--skip-server-warmup"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram:
        model.save_pretrained(start := Path(ram, "start"))
        with serving_sglang(start, *flags, dtype="bfloat16", plugin=True) as sglang:
            print(f"SGLang {sglang.ask('/server_info')['version']}, two tensor-parallel workers")
            engine_rounds.show_memory(sglang.url, model, lambda: memory_of(sglang), ADMIN_KEY)
            table("Times", "transport", "way", "trainer to serving", "generation stops")
            for transport in ("shm", "tcp"):
                compare(sglang, model, transport, Path(ram, "next"), rounds)


def compare(sglang: Any, model: Any, transport: str, folder: Path, rounds: int) -> None:
    with engine_rounds.publisher_for(sglang.url, model, transport, ADMIN_KEY) as publisher:
        ways: dict[str, Callable[[], Times]] = {
            "weightsync": functools.partial(engine_rounds.by_weightsync, publisher),
            "saving and reloading": functools.partial(by_folder, sglang, model, folder),
        }
        for name, route in (("tensors in shared memory", "shm"), ("a Gloo broadcast", "gloo")):
            session = session_for(sglang, model, route)
            ways[name] = functools.partial(by_session, sglang, model, session)
        ours, *theirs = engine_rounds.show_medians(ways, model, transport, rounds)
    whole, stop = (min(each) for each in zip(*theirs, strict=True))
    faster, shorter = f"{whole / ours[0]:.1f}x faster", f"{ours[1] / stop:.2f} as long"
    row(transport, "against the best of SGLang's own", faster, shorter)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    main(parser.parse_args().rounds)
