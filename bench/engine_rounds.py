"""What the benchmarks of vLLM's and of SGLang's plugin share."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
import transformers

import weightsync
from weightsync._commands.bench.rounds import WARM_UP, shuffled
from weightsync._commands.bench.tables import ms, row, table
from weightsync._commands.bench.workload import llama

Times = tuple[float, float]  # from the trainer until serving, and for how long generation stops
Memory = Callable[[], list[list[int]]]  # each worker's bytes of parameters, and of resident memory


def trainer_for_two_workers() -> Any:
    transformers.logging.disable_progress_bar()
    config = llama(False, torch.bfloat16).config
    config.update({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def cast_of(model: Any) -> dict[str, torch.Tensor]:
    return {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}


def publisher_for(url: str, model: Any, transport: str, token: str | None) -> weightsync.Publisher:
    options: Any = {"transport": transport, "in_flight": "keep", "delta": False, "token": token}
    return weightsync.Publisher(model, engines=url, **options)


def by_weightsync(publisher: weightsync.Publisher) -> Times:
    report = publisher.publish(1).wait()
    return report.seconds, report.engines[0].pause_seconds


def show_memory(url: str, model: Any, memory: Memory, token: str | None = None) -> None:
    before = memory()
    with publisher_for(url, model, "tcp", token) as publisher:
        sent = [publisher.publish(step).wait().bytes_sent for step in range(4)][-1]
        after = memory()
    table("Over tcp", "ratio", "measured")
    row("bytes sent, of the workers' parameters", f"{sent / sum(held for held, _ in after):.3f}")
    growth = max((now - then) / held for (held, then), (_, now) in zip(before, after, strict=True))
    row("a worker's extra memory, of its parameters", f"{growth:.2f}")


def show_medians(
    ways: dict[str, Callable[[], Times]], model: Any, transport: str, rounds: int
) -> list[list[float]]:
    """Runs the ways in a new order in each round. Returns their times in the given order."""
    samples: dict[str, list[Times]] = {way: [] for way in ways}
    for order in shuffled(ways, rounds):
        for parameter in model.parameters():
            parameter.data += 0.001
        for way in order:
            samples[way].append(ways[way]())
    medians = [
        [statistics.median(each) for each in zip(*times[WARM_UP:], strict=True)]
        for times in samples.values()
    ]
    for way, (whole, stop) in zip(ways, medians, strict=True):
        row(transport, way, ms(whole) if whole else "", ms(stop))
    return medians
