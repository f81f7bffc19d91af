"""Compares saving with save_pretrained, torch's async_save, and a plain write."""

import contextlib
import functools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint import state_dict

from suite import memory
from suite.processes import Engine, Trainer
from weightsync import Checkpoints, Publisher
from weightsync._commands import workers
from weightsync._commands.bench.rounds import WARM_UP, shuffled
from weightsync._commands.bench.tables import mb, ms, row, table
from weightsync._commands.bench.workload import RANKS, Case

WAYS = ("publish", "save", "save_pretrained", "async_save", "save_state", "async_save_state")
Finish = Callable[[], object]


class Saver(Trainer):
    """Each save method stalls the trainer, and then returns a function that waits for the rest."""

    def begin(self, url: str, folder: Path) -> None:
        self._folder = folder
        self._optimizer = torch.optim.AdamW(self._model.parameters())
        state_dict.get_state_dict(self._model, self._optimizer)  # creates the optimizer's state
        self._beside: Any = dist.new_group(backend="gloo")
        self._before = memory.baseline()
        for way in ("weights", "state"):
            checkpoints = Checkpoints(folder / way, latest=False)
            engines = [url] if way == "weights" else []
            self._publishers[way] = Publisher(
                self._model, engines=engines, checkpoints=checkpoints, dtype=torch.bfloat16
            )
        transformers.logging.disable_progress_bar()

    def _publish(self) -> Finish:
        return self._publishers["weights"].publish(self._step).wait

    def _save(self) -> Finish:
        return self._publishers["weights"].publish(self._step, save=True).wait

    def _save_alone(self) -> Finish:
        return self._publishers["weights"].save(self._step).wait

    def _save_state(self) -> Finish:
        state = {"optimizer": self._optimizer}
        return self._publishers["state"].publish(self._step, save=True, state=state).wait

    def _save_pretrained(self) -> Finish:
        options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True)
        whole: Any = state_dict.get_model_state_dict(self._model, options=options)
        whole.pop("lm_head.weight", None)  # tied
        cast = {name: tensor.bfloat16() for name, tensor in whole.items()}
        self._model.save_pretrained(self._folder / "theirs", state_dict=cast)
        return dist.barrier

    def _async_save(self, with_state: bool = False) -> Finish:
        state: dict[str, Any] = {"model": state_dict.get_model_state_dict(self._model)}
        if with_state:
            state["optimizer"] = state_dict.get_optimizer_state_dict(self._model, self._optimizer)
        saving: Any = dcp.async_save(
            state,
            checkpoint_id=self._folder / "theirs",
            process_group=self._beside,
        )
        return functools.partial(saving.result)

    def _async_save_state(self) -> Finish:
        return self._async_save(with_state=True)

    def measure(self, way: str) -> tuple[float, float, int]:
        """Returns the stall, the further time until the save is done, and the bytes written."""
        dist.barrier()
        start = time.perf_counter()
        finish = getattr(self, f"_{way}")()
        stalled = time.perf_counter()
        finish()
        ended = time.perf_counter()
        dist.barrier()
        size = 0
        for made in [*self._folder.glob("*/step-*"), *self._folder.glob("theirs")]:
            if dist.get_rank() == 0:
                size += sum(file.stat().st_size for file in made.rglob("*.safetensors"))
                shutil.rmtree(made)
        return stalled - start, ended - stalled, size

    def extra_memory(self) -> int:
        return memory.peak() - self._before


def _plain_write(folder: Path, size: int) -> float:
    data = memoryview(os.urandom(1 << 20) * -(-size // (1 << 20)))[:size]
    start = time.perf_counter()
    with (folder / "plain").open("wb") as file:
        file.write(data)
        os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    (folder / "plain").unlink()
    return seconds


def run(tiny: bool, rounds: int) -> None:
    samples: dict[str, list[float]] = {}
    sizes = {}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engine = stack.enter_context(workers.start(functools.partial(Engine, tiny), 1))
        ranks = stack.enter_context(
            workers.start(functools.partial(Saver, Case(2, False), tiny), RANKS)
        )
        ranks.call("begin", *engine.call("url", "shm"), folder)
        peaks = {}
        for way in ("save", "save_state"):
            for _ in range(WARM_UP):
                ranks.call("change")
                ranks.call("measure", way)
            peaks[way] = max(ranks.call("extra_memory"))
        for ways in shuffled((*WAYS, "save_alone"), rounds):
            for way in ways:
                ranks.call("change")
                os.sync()
                stall, rest, sizes[way] = map(max, zip(*ranks.call("measure", way), strict=True))
                samples.setdefault(way, []).append(stall)
                if way in ("save_alone", "save_state"):
                    os.sync()
                    samples.setdefault(f"{way} durable", []).append(rest)
                    samples.setdefault(f"{way} plain", []).append(_plain_write(folder, sizes[way]))
        ranks.call("close")
    seconds = {way: statistics.median(each[WARM_UP:]) for way, each in samples.items()}

    table("How long a save stalls FSDP2 ranks", "call", "stall", "of")
    for title, way, other, than in [
        ("publish", "publish", "", ""),
        ("publish, saving the served weights", "save", "publish", "publish"),
        ("full state dict and save_pretrained", "save_pretrained", "save", "ours"),
        ("async_save of the weights", "async_save", "save", "ours"),
        ("publish, saving resume state too", "save_state", "", ""),
        ("async_save of weights and optimizer", "async_save_state", "save_state", "ours"),
    ]:
        row(title, ms(seconds[way]), other and f"{seconds[way] / seconds[other]:.2f} of {than}")
    columns = "size", "durable after", "plain write and fsync", "of its speed", "a rank's peak"
    table("From the stall's end until the checkpoint is durable", "checkpoint", *columns)
    for title, way, peak in [
        ("weights", "save_alone", "save"),
        ("with state", *["save_state"] * 2),
    ]:
        ours, plain = seconds[f"{way} durable"], seconds[f"{way} plain"]
        row(title, mb(sizes[way]), ms(ours), ms(plain), f"{plain / ours:.0%}", mb(peaks[peak]))
