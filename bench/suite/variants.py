"""Compares other kinds of publish with a plain LoRA publish over shm."""

import contextlib
import functools
import importlib.util
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from suite.processes import Trainer
from weightsync import Receiver
from weightsync._commands import workers
from weightsync._commands.bench.rounds import medians
from weightsync._commands.bench.tables import mb, ms, row, table
from weightsync._commands.bench.workload import RANKS, Case, llama, with_lora

VARIANTS: dict[str, dict[str, bool]] = {
    "DoRA": {"dora": True},
    "NF4 base": {"nf4": True},
    "FP8 engine": {"fp8": True},
    "merge=False": {"merge": False},
}


class Engine:
    def __init__(self, case: Case, tiny: bool) -> None:
        self._model = llama(tiny, torch.float32).bfloat16()
        if not case.merge:
            self._model = with_lora(self._model, case)
        for layer in self._model.model.layers.modules() if case.fp8 else ():
            if isinstance(layer, torch.nn.Linear):
                grid = [-(-size // 128) for size in layer.weight.shape]
                layer.register_buffer("weight_scale_inv", torch.zeros(grid))
                layer.weight.requires_grad_(False).data = layer.weight.to(torch.float8_e4m3fn)
        self._receiver = Receiver(self._model, listen="127.0.0.1:0")

    def url(self) -> str | None:
        return self._receiver.url

    def adapter_bytes(self) -> int:
        return sum(p.nbytes for name, p in self._model.named_parameters() if "lora_" in name)


class Pair:
    """A trainer and its engine."""

    def __init__(self, engine: Any, ranks: Any, folder: Path) -> None:
        self._ranks = ranks
        self._before = ranks.call("baseline")
        self.adapter_bytes = engine.call("adapter_bytes")[0]
        ranks.call("connect", "shm", *engine.call("url"), folder)

    def seconds(self) -> float:
        self._ranks.call("change")
        return float(max(self._ranks.call("seconds_of", "shm", 0)))

    def bytes_sent(self) -> int:
        return int(self._ranks.call("publish", "shm")[0].bytes_sent)

    def peak(self) -> int:
        return int(max(a - b for a, b in zip(self._ranks.call("peak"), self._before, strict=True)))


@contextlib.contextmanager
def _pair(case: Case, tiny: bool) -> Iterator[Pair]:
    with (
        tempfile.TemporaryDirectory() as folder,
        workers.start(functools.partial(Engine, case, tiny), 1) as engine,
        workers.start(functools.partial(Trainer, case, tiny), RANKS) as ranks,
    ):
        yield Pair(engine, ranks, Path(folder))
        ranks.call("close")


def run(tiny: bool, rounds: int) -> None:
    columns = "plain LoRA", "this", "ratio", "sent", "a rank's peak: plain LoRA", "this"
    table("Beside a plain LoRA publish, over shm", "trainer", "kind", *columns)
    for fsdp in (1, 2):
        with _pair(Case(fsdp, True), tiny) as plain:
            for name, options in VARIANTS.items():
                if options.get("nf4") and importlib.util.find_spec("bitsandbytes") is None:
                    row(f"FSDP{fsdp}", name, "needs bitsandbytes", *[""] * 5)
                    continue
                with _pair(Case(fsdp, True, **options), tiny) as other:
                    base, own = medians((plain.seconds, other.seconds), rounds)
                    sent = mb(other.bytes_sent())
                    if other.adapter_bytes:
                        sent += f", {other.bytes_sent() / other.adapter_bytes:.3f} of the adapter"
                    peaks = mb(plain.peak()), mb(other.peak())
                    row(f"FSDP{fsdp}", name, ms(base), ms(own), f"{own / base:.2f}", sent, *peaks)
