"""What a publish would do."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from weightsync._model.describe import Description
from weightsync._model.peft.adapters import Change, Tokens
from weightsync._model.tensors import DTYPES
from weightsync._trainer.update import EngineReport

_SHOWN = 3  # of each kind of tensor
_UNITS = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Print it. In a pipeline, `renames`, `skips` and `merges` are of this rank's stage."""

    tensors: dict[str, tuple[torch.dtype, tuple[int, ...]]]
    """What would be sent, by name. Tied tensors are one."""
    renames: dict[str, tuple[str, ...]]
    """By a tensor's name in the model: the names that it has in a checkpoint, if they differ."""
    skips: tuple[str, ...]
    """The tensors and modules that `skip` leaves out."""
    merges: dict[str, str]
    """By a tensor's name in the model: what is merged into it."""
    engines: tuple[EngineReport, ...]
    """The transport to each, and the bytes of a full version."""
    left_behind: dict[str, str]
    memory_bytes: int
    """What this rank would hold of snapshots, or of a bucket."""

    def __str__(self) -> str:
        size = sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.tensors.values())
        dtypes = sorted({str(dtype).removeprefix("torch.") for dtype, _ in self.tensors.values()})
        lines = [
            f"A version has {len(self.tensors)} tensors, {_size(size)}, in {', '.join(dtypes)}."
        ]
        lines += _some("Renamed", [f"{a} -> {', '.join(b)}" for a, b in self.renames.items()])
        lines += _some("Skipped", self.skips)
        lines += _some("Merged", [f"{name}: {what}" for name, what in self.merges.items()])
        for engine in self.engines:
            lines.append(f"{engine.name} gets {_size(engine.bytes_sent)} over {engine.transport}.")
            lines += [f"  {note}" for note in engine.notes]
        lines += [f"{name} is left behind: {cause}" for name, cause in self.left_behind.items()]
        return "\n".join([*lines, f"This rank holds {_size(self.memory_bytes)} for that."])


def _size(count: int) -> str:
    return next(f"{count / n:.1f} {unit}" for n, unit in _UNITS if count >= n or unit == "kB")


def _some(title: str, items: Sequence[str]) -> list[str]:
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
    """By the prefix of each module inside all wrappers: the one that it has with them."""
    if not isinstance(model, torch.nn.Module):
        return {}
    paths = {id(module): f"{path}." * bool(path) for path, module in model.named_modules()}
    inner = description.walk.modules
    # A module that is used twice goes by its own name the second time.
    return {prefix: paths.pop(id(module), prefix) for prefix, module in inner.items()}


def explanation_of(
    model: object, description: Description, preview: tuple[Any, ...]
) -> Explanation:
    manifest, engines, left_behind, memory = preview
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
        tensors={names[0]: (DTYPES[dtype], tuple(shape)) for names, shape, dtype, _ in manifest},
        renames=renames,
        skips=tuple(skips),
        merges=merges,
        engines=tuple(EngineReport(*engine) for engine in engines),
        left_behind=left_behind,
        memory_bytes=memory,
    )
