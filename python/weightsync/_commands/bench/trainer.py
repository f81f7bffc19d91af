"""One rank of the benchmark's trainer."""

import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from weightsync import _native
from weightsync._commands.bench.loop import Loop
from weightsync._commands.bench.workload import RANKS, Case, sharded
from weightsync._model.tensors import view_of
from weightsync._trainer.publisher import Publisher
from weightsync._trainer.update import Report


class Trainer:
    def __init__(self, case: Case, tiny: bool) -> None:
        self._case = case
        self._model = sharded(case, tiny)
        self._publishers: dict[str, Publisher] = {}
        self._step = 0
        self._floor: tuple[torch.Tensor, torch.Tensor] | None = None

    def connect(
        self, transport: str, urls: str | list[str], folder: Path | None, way: str = ""
    ) -> None:
        self._publishers[way or transport] = Publisher(
            self._model,
            engines=urls,
            transport=transport,
            checkpoints=folder,
            merge=self._case.merge,
        )

    def connect_loop(self, port: int, store: str) -> None:
        self._loop = Loop(self._model, self._case, port, store)

    def close(self) -> None:
        while self._publishers:
            self._publishers.popitem()[1].close()

    @torch.no_grad()
    def change(self) -> None:
        """Changes every trainable value by enough to show in bf16."""
        self._step += 1
        for parameter in self._model.parameters():
            if parameter.requires_grad:
                local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
                local.add_((0.01, 0.02, -0.03)[self._step % 3])

    def publish(self, transport: str, save: bool = False) -> Report:
        return self._publishers[transport].publish(self._step, save=save).wait("serving")

    def seconds_of(self, way: str, elements: int) -> float:
        """Times one sync. The method "floor" only casts this rank's elements, as a lower bound."""
        if way == "floor" and self._floor is None:
            share = elements // RANKS
            self._floor = torch.randn(share), torch.zeros(share, dtype=torch.bfloat16)
        dist.barrier()
        start = time.perf_counter()
        if way == "loop":
            self._loop.sync()
        elif way == "floor" and self._floor is not None:
            _native.bare_cast(view_of(self._floor[0], way), view_of(self._floor[1], way), RANKS)
        else:
            self.publish(way)
        return time.perf_counter() - start
