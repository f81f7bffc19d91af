"""Compares a sync through our vLLM plugin with vLLM's own reload, and with its lower bounds."""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import engine_rounds
from engine_rounds import Times
from servers import PLUGIN, serving
from weightsync._commands.bench.tables import row, table


def on_workers(vllm: Any, method: str, *arguments: str) -> list[Any]:
    return list(vllm.ask("/collective_rpc", {"method": method, "args": arguments})["results"])


def by_reload(vllm: Any, model: Any, folder: Path) -> Times:
    """vLLM's only own way on a CPU. The folder is in RAM."""
    start = time.perf_counter()
    model.save_pretrained(folder, state_dict=engine_rounds.cast_of(model))
    saved = time.perf_counter()
    vllm.reload(folder)
    return time.perf_counter() - start, time.perf_counter() - saved


def empty_pause(vllm: Any) -> Times:
    start = time.perf_counter()
    vllm.ask("/pause?mode=keep&clear_cache=true", {})
    vllm.ask("/resume", {})
    return 0, time.perf_counter() - start


def bare_copy(vllm: Any) -> Times:
    return 0, max(seconds for (seconds,) in on_workers(vllm, "seconds_to_copy"))


def main(rounds: int) -> None:
    model = engine_rounds.trainer_for_two_workers()
    flags = *PLUGIN, "--tensor-parallel-size=2", "--skip-tokenizer-init"
    flags += ("--worker-extension-cls=vllm_timer.Timer",)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram:
        model.save_pretrained(start := Path(ram, "start"))
        with serving(start, *flags, dtype="bfloat16", paths=[Path(__file__).parent]) as vllm:
            print(f"vLLM {vllm.ask('/version')['version']}, two tensor-parallel workers")
            engine_rounds.show_memory(vllm.url, model, lambda: on_workers(vllm, "memory"))
            table("Times", "transport", "way", "trainer to serving", "generation stops")
            for transport in ("shm", "tcp"):
                compare(vllm, model, transport, Path(ram, "next"), rounds)


def compare(vllm: Any, model: Any, transport: str, folder: Path, rounds: int) -> None:
    with engine_rounds.publisher_for(vllm.url, model, transport, None) as publisher:
        ways: dict[str, Callable[[], Times]] = {
            "weightsync": functools.partial(engine_rounds.by_weightsync, publisher),
            "saving and reloading": functools.partial(by_reload, vllm, model, folder),
            "an empty pause and resume": functools.partial(empty_pause, vllm),
            "a bare copy": functools.partial(bare_copy, vllm),
        }
        ours, theirs, pause, copy = engine_rounds.show_medians(ways, model, transport, rounds)
    allowed = pause[1] + 1.5 * copy[1]
    faster, of_allowed = f"{theirs[0] / ours[0]:.1f}x faster", f"{ours[1] / allowed:.2f} of that"
    row(transport, "against reloading; against a pause and 1.5 copies", faster, of_allowed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    main(parser.parse_args().rounds)
