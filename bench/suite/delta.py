"""Compares deltas with full versions, for real optimizer steps on a pretrained model."""

import collections
import functools
import statistics
import time
from pydoc_data.topics import topics  # English prose that comes with Python
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import zstandard

from suite import throttle
from weightsync import Error, Publisher, Receiver
from weightsync._commands import pretrained, workers
from weightsync._commands.bench.rounds import WARM_UP, shuffled
from weightsync._commands.bench.tables import mb, ms, row, table
from weightsync._commands.bench.workload import RANKS, fsdp2, llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATES = (2e-6, 7.5e-6, 2e-5, 1e-3)
TOKENS = 64  # in each rank's batch
GIGABIT = 125e6
SLOW = "1 Gbit/s"
LINKS = ("loopback", SLOW)
CHOICES = (False, True, "auto")

Way = tuple[str, str, Any]  # the link, the swap mode, and the option `delta`
WAYS: list[Way] = [(link, "flip", each) for link in LINKS for each in CHOICES]
WAYS += [("loopback", "copy", False), ("loopback", "in_place", True)]
Medians = dict[Any, float]  # for one learning rate, keyed by way and quantity


class Engine:
    def __init__(self, tiny: bool) -> None:
        self._tiny = tiny
        self._models: list[torch.nn.Module] = []
        self._before: list[torch.Tensor] = []

    def listen(self, swap: Any, address: str, data_port: int) -> str | None:
        half = torch.bfloat16
        model = llama(True, half) if self._tiny else pretrained.load_model(MODEL, "bfloat16")
        self._models.append(model)
        return Receiver(model, listen=address, data_port=data_port, swap=swap).url

    def compare(self) -> tuple[float, int]:
        """Returns the fraction changed since the last call, and the zstd size of the XOR."""
        first, *others = (
            [each.detach().view(torch.int16) for each in model.parameters()]
            for model in self._models
        )
        if not all(all(map(torch.equal, first, other)) for other in others):
            raise Error("the ways have brought different weights")
        changed = size = 0
        for now, before in zip(first, self._before or first, strict=True):
            flipped = now ^ before
            changed += int(flipped.count_nonzero())
            size += len(zstandard.compress(flipped.numpy().tobytes(), level=1))
        self._before = [each.clone() for each in first]
        return changed / sum(map(torch.numel, first)), size


class Trainer:
    def __init__(self, tiny: bool) -> None:
        text = "\n".join(topics.values())[:200_000]
        if tiny:
            model, tokens = llama(tiny, torch.float32), list(text.encode())
        else:
            model = pretrained.load_model(MODEL, "float32")
            tokens = pretrained.load_tokenizer(MODEL).encode(text, verbose=False)
        self._model = fsdp2(model, list(model.model.layers))
        self._batches = torch.tensor(tokens).split(TOKENS)[dist.get_rank() :: RANKS]
        self._optimizer = torch.optim.AdamW(self._model.parameters())
        self._publishers: dict[Way, Publisher] = {}
        self._step = 0

    def connect(self, way: Way, url: str) -> None:
        self._publishers[way] = Publisher(self._model, engines=url, transport="tcp", delta=way[2])

    def train(self, rate: float) -> None:
        self._step += 1
        batch = self._batches[self._step % len(self._batches)][None]
        self._optimizer.param_groups[0]["lr"] = rate
        self._model(batch, labels=batch).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def publish(self, way: Way) -> dict[str, float]:
        dist.barrier()
        start = time.perf_counter()
        report = self._publishers[way].publish(self._step).wait()
        return {
            "time": time.perf_counter() - start,
            "capture": report.capture_seconds,
            "bytes": report.bytes_sent,
            "pause": report.engines[0].pause_seconds,
        }

    def close(self) -> None:
        for publisher in self._publishers.values():
            publisher.close()


def _measure(tiny: bool, rounds: int) -> list[Medians]:
    with (
        workers.start(functools.partial(Engine, tiny), 1) as engine,
        workers.start(functools.partial(Trainer, tiny), RANKS) as ranks,
    ):
        for way in WAYS:
            if way[0] == "loopback":
                (url,) = engine.call("listen", way[1], f"{throttle.OUTER}:0", 0)
            else:
                link = throttle.Throttle(GIGABIT)
                engine.call("listen", way[1], f"{throttle.INNER}:{link.port}", link.data_port)
                url = f"{throttle.OUTER}:{link.port}"
            ranks.call("connect", way, url)
        medians = []
        for rate in RATES:
            samples = collections.defaultdict[Any, list[float]](list)
            for ways in shuffled(WAYS, rounds):
                ranks.call("train", rate)
                for way in ways:
                    found = ranks.call("publish", way)
                    for key in found[0]:
                        samples[way, key].append(max(each[key] for each in found))
                for key, value in zip(("changed", "zstd"), *engine.call("compare"), strict=True):
                    samples[key].append(value)
            medians.append({key: statistics.median(of[WARM_UP:]) for key, of in samples.items()})
        ranks.call("close")
    return medians


class Ratios(NamedTuple):
    """`full` and `zstd` are sizes divided by the delta's size.

    `capture` and `pause` are the delta's times divided by those of a full version.
    """

    full: float
    zstd: float
    capture: float
    pause: float


def ratios(of: Medians) -> Ratios:
    full, forced, *_, copied, edited = WAYS
    return Ratios(
        of[full, "bytes"] / of[forced, "bytes"],
        of["zstd"] / of[forced, "bytes"],
        of[forced, "capture"] / of[full, "capture"],
        of[edited, "pause"] / of[copied, "pause"],
    )


def _times(of: Medians, link: str) -> list[float]:
    return [of[(link, "flip", each), "time"] for each in CHOICES]


def gain(of: Medians, link: str) -> float:
    never, always, _ = _times(of, link)
    return never / always


def regret(of: Medians, link: str) -> float:
    never, always, auto = _times(of, link)
    return auto / min(never, always)


def run(tiny: bool, rounds: int) -> list[Medians]:
    medians = _measure(tiny, rounds)
    columns = "payload", "smaller than full", "than XOR with zstd", "capture, of a plain one"
    table("Deltas of AdamW steps", "rate", "changed", *columns, "pause in place", "of a full copy")
    for rate, of in zip(RATES, medians, strict=True):
        size, found = of[WAYS[1], "bytes"], ratios(of)
        row(
            f"{rate:.1e}",
            f"{of['changed']:.2%}",
            mb(size) if size > 1e7 else f"{size / 1e6:.2f} MB",
            f"{found.full:.1f}x",
            f"{found.zstd:.2f}x",
            f"{found.capture:.2f}",
            ms(of[WAYS[-1], "pause"]),
            f"{found.pause:.2f}",
        )
    columns = "False", "True", "auto", "True is faster"
    table(
        "From publish until serving, by `delta`", "link", "changed", *columns, "auto, of the better"
    )
    for link in LINKS:
        for of in medians:
            shown = f"{gain(of, link):.2f}x", f"{regret(of, link):.2f}"
            row(link, f"{of['changed']:.2%}", *map(ms, _times(of, link)), *shown)
    return medians
