"""The trainer and engine of `weightsync bench`, extended with the suite's other measurements."""

import contextlib
import functools
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from suite import memory
from weightsync import Publisher, Receiver
from weightsync._commands import workers
from weightsync._commands.bench import engine, trainer
from weightsync._commands.bench.workload import RANKS, Case, llama
from weightsync._commands.workers import Workers


class Trainer(trainer.Trainer):
    def build_own_engine(self, tiny: bool) -> None:
        own = llama(tiny, torch.bfloat16).state_dict()

        def load_weights(weights: Iterable[tuple[str, torch.Tensor]]) -> None:
            for name, tensor in weights:
                own[name].copy_(tensor)

        self._own_engine = Receiver(load_weights, listen=None)

    def connect_without_snapshot(self, way: str, url: str | None) -> None:
        self._publishers[way] = Publisher(
            self._model,
            engines=url or self._own_engine,
            transport=way if url else "auto",
            dtype=torch.bfloat16,
            snapshot=False,
        )

    def release(self, way: str) -> None:
        self._publishers[way].release()

    def baseline(self) -> int:
        return memory.baseline()

    def peak(self) -> int:
        return memory.peak()

    def resident(self) -> int:
        return memory.resident()


class Engine(engine.Engine):
    def __init__(self, tiny: bool) -> None:
        super().__init__(tiny)
        self._requests: list[threading.Thread] = []
        self._loaded = False

    def resident(self) -> int:
        return memory.resident()

    def start_requests(self, way: str, count: int) -> None:
        self._loaded = True
        self._requests = [threading.Thread(target=self._decode, args=[way]) for _ in range(count)]
        for thread in self._requests:
            thread.start()

    def stop_requests(self) -> None:
        self._loaded = False
        for thread in self._requests:
            thread.join()

    @torch.no_grad()
    def _decode(self, way: str) -> None:
        while self._loaded and threading.main_thread().is_alive():
            with self._receivers[way].pin():
                self._models[way](torch.tensor([[1]]))


@contextlib.contextmanager
def processes(case: Case, tiny: bool) -> Iterator[tuple[Workers, Workers, Path]]:
    """Starts an engine and the trainer's ranks, and yields a folder for their checkpoints."""
    with (
        tempfile.TemporaryDirectory() as folder,
        workers.start(functools.partial(Engine, tiny), 1) as served,
        workers.start(functools.partial(Trainer, case, tiny), RANKS) as ranks,
    ):
        yield served, ranks, Path(folder)
        ranks.call("close")


def connect(served: Workers, ranks: Workers, transport: str, folder: Path) -> None:
    ranks.call("connect", transport, *served.call("url", transport), folder / transport)
