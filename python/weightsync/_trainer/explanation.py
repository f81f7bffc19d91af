"""The result of `Publisher.explain`: what a publish would do."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from weightsync._model.describe import Description
from weightsync._model.peft.adapters import Change, Tokens
from weightsync._model.tensors import DTYPES
from weightsync._native import Preview
from weightsync._trainer.update import EngineReport, engine_reports

_SHOWN = 3  # examples printed for each list
_UNITS = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))
_STAGING_TEXTS = {
    "gpu": "stages up to {} on its GPU",
    "pinned": "stages up to {} in pinned host memory, as its GPU is too full. A delta that fits "
    "stays on the GPU",
    "host": "stages up to {} in host memory",
    "snapshot": "reads the version from the trainer's snapshot",
    "in_place": "receives the version into its weights",
}


class WorkerStaging(NamedTuple):
    """Where one of an engine's workers would hold a full version until the commit."""

    place: str
    """One of "gpu", "pinned", "host", "snapshot" and "in_place"."""
    bytes: int
    """The memory that the worker needs for that."""


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What a publish would do. Print it for a summary.

    With pipeline parallelism, `renames`, `skips` and `merges` cover only this rank's stage.
    """

    tensors: dict[str, tuple[torch.dtype, tuple[int, ...]]]
    """The dtype and shape of each tensor that would be sent. Tied tensors appear once."""
    renames: dict[str, tuple[str, ...]]
    """Maps a tensor's name in the model to its names in a checkpoint, where they differ."""
    skips: tuple[str, ...]
    """The tensors and modules that `skip` leaves out."""
    merges: dict[str, str]
    """Maps a tensor's name in the model to a description of the adapters merged into it."""
    engines: tuple[EngineReport, ...]
    """Each engine's transport, and the bytes that a full version would send to it."""
    left_behind: dict[str, str]
    memory_bytes: int
    """The memory that this rank would use for snapshots, or for a bucket."""
    bytes_by_transport: dict[str, dict[str, int]]
    """Maps the name of each engine that has two transports to the bytes that each would carry."""
    staging: dict[str, tuple[WorkerStaging, ...]]
    """Maps the name of each engine that has a Receiver to where its workers would stage."""

    def __str__(self) -> str:
        size = sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.tensors.values())
        dtypes = sorted({str(dtype).removeprefix("torch.") for dtype, _ in self.tensors.values()})
        lines = [
            f"A version has {len(self.tensors)} tensors, {_size(size)}, in {', '.join(dtypes)}."
        ]
        lines += _abridged("Renamed", [f"{a} -> {', '.join(b)}" for a, b in self.renames.items()])
        lines += _abridged("Skipped", self.skips)
        lines += _abridged("Merged", [f"{name}: {what}" for name, what in self.merges.items()])
        for engine in self.engines:
            what = f"it from {engine.source}" if engine.source else _size(engine.bytes_sent)
            backend = f", with {engine.backend}" if engine.backend else ""
            lines.append(f"{engine.name} gets {what} over {engine.transport}{backend}.")
            split = self.bytes_by_transport.get(engine.name, {})
            lines += [f"  {_size(count)} over {name}" for name, count in split.items()]
            lines += [f"  {note}" for note in engine.notes]
            lines += [f"  {line}" for line in _staging_lines(self.staging.get(engine.name, ()))]
        lines += [f"{name} is left behind: {cause}" for name, cause in self.left_behind.items()]
        return "\n".join([*lines, f"This rank holds {_size(self.memory_bytes)} for that."])


def _size(count: int) -> str:
    return next(f"{count / n:.1f} {unit}" for n, unit in _UNITS if count >= n or unit == "kB")


def _staging_lines(workers: Sequence[WorkerStaging]) -> Iterator[str]:
    by_place = collections.defaultdict(list)
    for rank, worker in enumerate(workers):
        by_place[worker.place].append(rank)
    for place, ranks in by_place.items():
        if len(ranks) == len(workers):
            who = "Each worker" if len(ranks) > 1 else "The engine"
        else:
            more = f" and {len(ranks) - _SHOWN} more" * (len(ranks) > _SHOWN)
            listed = ", ".join(map(str, ranks[:_SHOWN])) + more
            who = f"Each of the workers {listed}" if len(ranks) > 1 else f"Worker {listed}"
        largest = max(workers[rank].bytes for rank in ranks)
        yield f"{who} {_STAGING_TEXTS[place].format(_size(largest))}."


def _abridged(title: str, items: Sequence[str]) -> list[str]:
    more = [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return [f"{title}: {len(items)}", *(f"  {each}" for each in [*items[:_SHOWN], *more])]


def _text_of(changes: Iterable[Change]) -> str:
    return " and ".join(
        f"{len(each.indices)} trainable tokens"
        if isinstance(each, Tokens)
        else f"{'LoRA' if each.magnitude is None else 'DoRA'} of rank "
        f"{each.a.shape[0] // each.experts} and scale {each.scale:g}"
        for each in changes
    )


def _wrapped_names(model: object, description: Description) -> dict[str, str]:
    """Maps each module's prefix without wrappers to its prefix in `model.named_modules()`."""
    if not isinstance(model, torch.nn.Module):
        return {}
    paths = {id(module): f"{path}." * bool(path) for path, module in model.named_modules()}
    inner = description.walk.modules
    # `named_modules` lists a shared module once, so its second use keeps the unwrapped prefix.
    return {prefix: paths.pop(id(module), prefix) for prefix, module in inner.items()}


def explanation_of(model: object, description: Description, preview: Preview) -> Explanation:
    sent = (info for info in preview.manifest() if not info.is_kept)
    walk, wrapped = description.walk, _wrapped_names(model, description)
    renames, merges, skips = {}, {}, [prefix[:-1] for prefix in walk.skipped]
    for name, _, _, changes in walk.entries:
        leaf = name.rpartition(".")[2]
        prefix = name.removesuffix(leaf)
        own = wrapped.get(prefix, prefix) + leaf
        stored = tuple(description.names.stored_names(name))
        if not stored:
            skips.append(own)
        elif stored != (own,):
            renames[own] = stored
        if stored and changes and walk.merges:
            merges[own] = _text_of(changes)
    return Explanation(
        tensors={info.name: (DTYPES[info.dtype], tuple(info.shape)) for info in sent},
        renames=renames,
        skips=tuple(skips),
        merges=merges,
        engines=engine_reports(preview.engines),
        left_behind=preview.left_behind,
        memory_bytes=preview.snapshot_bytes * preview.snapshots,
        bytes_by_transport=preview.bytes_by_transport,
        staging={
            name: tuple(WorkerStaging(worker.place, worker.bytes) for worker in workers)
            for name, workers in preview.staging.items()
        },
    )
