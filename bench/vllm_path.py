"""Compares a sync through our vLLM plugin with vLLM's own reload, and with its lower bounds."""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import weightsync
from servers import PLUGIN, serving
from weightsync._commands.bench.rounds import WARM_UP, shuffled
from weightsync._commands.bench.tables import ms, row, table
from weightsync._commands.bench.workload import llama

Times = tuple[float, float]  # from the trainer until serving, and for how long generation stops


def on_workers(vllm: Any, method: str, *arguments: str) -> list[Any]:
    return list(vllm.ask("/collective_rpc", {"method": method, "args": arguments})["results"])


def by_reload(vllm: Any, model: Any, folder: Path) -> Times:
    """vLLM's only own way on a CPU. The folder is in RAM."""
    start = time.perf_counter()
    cast = {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}
    model.save_pretrained(folder, state_dict=cast)
    saved = time.perf_counter()
    vllm.reload(folder)
    return time.perf_counter() - start, time.perf_counter() - saved


def by_weightsync(publisher: weightsync.Publisher) -> Times:
    report = publisher.publish(1).wait()
    return report.seconds, report.engines[0].pause_seconds


def empty_pause(vllm: Any) -> Times:
    start = time.perf_counter()
    vllm.ask("/pause?mode=keep&clear_cache=true", {})
    vllm.ask("/resume", {})
    return 0, time.perf_counter() - start


def bare_copy(vllm: Any) -> Times:
    return 0, max(seconds for (seconds,) in on_workers(vllm, "seconds_to_copy"))


def main(rounds: int) -> None:
    transformers.logging.disable_progress_bar()
    config = llama(False, torch.bfloat16).config
    config.update({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    flags = *PLUGIN, "--tensor-parallel-size=2", "--skip-tokenizer-init"
    flags += ("--worker-extension-cls=vllm_timer.Timer",)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram:
        model.save_pretrained(start := Path(ram, "start"))
        with serving(start, *flags, dtype="bfloat16", paths=[Path(__file__).parent]) as vllm:
            print(f"vLLM {vllm.ask('/version')['version']}, two tensor-parallel workers")
            memory(vllm, model)
            table("Times", "transport", "way", "trainer to serving", "generation stops")
            for transport in ("shm", "tcp"):
                compare(vllm, model, transport, Path(ram, "next"), rounds)


def publisher_for(vllm: Any, model: Any, transport: str) -> weightsync.Publisher:
    options: Any = {"transport": transport, "in_flight": "keep", "delta": False}
    return weightsync.Publisher(model, engines=vllm.url, **options)


def memory(vllm: Any, model: Any) -> None:
    before = on_workers(vllm, "memory")
    with publisher_for(vllm, model, "tcp") as publisher:
        sent = [publisher.publish(step).wait().bytes_sent for step in range(4)][-1]
        after = on_workers(vllm, "memory")
    table("Over tcp", "ratio", "measured")
    row("bytes sent, of the workers' parameters", f"{sent / sum(held for held, _ in after):.3f}")
    growth = max((now - then) / held for (held, then), (_, now) in zip(before, after, strict=True))
    row("a worker's extra memory, of its parameters", f"{growth:.2f}")


def compare(vllm: Any, model: Any, transport: str, folder: Path, rounds: int) -> None:
    with publisher_for(vllm, model, transport) as publisher:
        ways: dict[str, Callable[[], Times]] = {
            "weightsync": functools.partial(by_weightsync, publisher),
            "saving and reloading": functools.partial(by_reload, vllm, model, folder),
            "an empty pause and resume": functools.partial(empty_pause, vllm),
            "a bare copy": functools.partial(bare_copy, vllm),
        }
        samples: dict[str, list[Times]] = {way: [] for way in ways}
        for order in shuffled(ways, rounds):
            for parameter in model.parameters():
                parameter.data += 0.001
            for way in order:
                samples[way].append(ways[way]())
    ours, theirs, pause, copy = medians = [
        [statistics.median(each) for each in zip(*times[WARM_UP:], strict=True)]
        for times in samples.values()
    ]
    for way, (whole, stop) in zip(ways, medians, strict=True):
        row(transport, way, ms(whole) if whole else "", ms(stop))
    allowed = pause[1] + 1.5 * copy[1]
    faster, of_allowed = f"{theirs[0] / ours[0]:.1f}x faster", f"{ours[1] / allowed:.2f} of that"
    row(transport, "against reloading; against a pause and 1.5 copies", faster, of_allowed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    main(parser.parse_args().rounds)
