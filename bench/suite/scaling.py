"""How the time of a version grows with its parameters, and with its tensors."""

import functools
import time

import torch

from weightsync import Publisher, Receiver
from weightsync._commands import workers
from weightsync._commands.bench.rounds import medians
from weightsync._commands.bench.tables import ms, row, table

TENSORS = 272  # as the benchmark's model has
Size = tuple[int, int]  # parameters and tensors


def _model(size: Size, dtype: torch.dtype) -> torch.nn.Module:
    model = torch.nn.Module()
    for number in range(size[1]):
        values = torch.ones(size[0] // size[1], dtype=dtype)
        model.register_parameter(f"w{number}", torch.nn.Parameter(values, requires_grad=False))
    return model


class Engine:
    def url(self, size: Size) -> str | None:
        return Receiver(_model(size, torch.bfloat16), listen="127.0.0.1:0").url


class Trainer:
    def __init__(self) -> None:
        self._ways: dict[Size, tuple[torch.nn.Module, Publisher]] = {}

    def connect(self, size: Size, url: str) -> None:
        model = _model(size, torch.float32)
        self._ways[size] = model, Publisher(model, engines=url, transport="shm")

    def seconds_of(self, size: Size) -> float:
        model, publisher = self._ways[size]
        for parameter in model.parameters():
            parameter.add_(1)
        start = time.perf_counter()
        publisher.publish(1).wait()
        return time.perf_counter() - start

    def close(self) -> None:
        for _, publisher in self._ways.values():
            publisher.close()


def run(rounds: int, elements: int) -> list[float]:
    sizes = [(elements, TENSORS), (10 * elements, TENSORS), (elements, 100 * TENSORS)]
    with (
        workers.start(Engine, 1) as engine,
        workers.start(Trainer, 1) as rank,
    ):

        def seconds_of(size: Size) -> float:
            return float(rank.call("seconds_of", size)[0])

        for size in sizes:
            rank.call("connect", size, *engine.call("url", size))
        times = medians([functools.partial(seconds_of, size) for size in sizes], rounds)
        rank.call("close")
    table("One rank over shm, at other sizes", "parameters", "tensors", "time", "ratio")
    for (parameters, tensors), median in zip(sizes, times, strict=True):
        row(f"{parameters / 1e6:.1f} M", tensors, ms(median), f"{median / times[0]:.1f}")
    return times
