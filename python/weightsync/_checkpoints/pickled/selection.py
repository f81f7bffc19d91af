"""Finds the model among a checkpoint's tensors, which may include an optimizer's."""

import collections
import re
from collections.abc import Collection
from typing import TypeVar

from weightsync._checkpoints.pickled.archives import LazyTensor
from weightsync._errors import CheckpointError

Value = TypeVar("Value")
_WRAPPERS = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")
_OF_OPTIMIZERS = re.compile(r"(^|\.)optim(izers?)?(_states?|_state_dict)?\.")
_HOLDERS = ("state_dict.", "model_state_dict.", "app.model.", "state.model.", "model.", "module.")


def unwrapped(tensors: dict[str, Value]) -> dict[str, Value]:
    return {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}


def under(key: str, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    prefix = key and f"{key.rstrip('.')}."
    found = {n.removeprefix(prefix): each for n, each in tensors.items() if n.startswith(prefix)}
    if not found:
        tops = sorted({name.partition(".")[0] for name in tensors})
        raise CheckpointError(
            f"it has no tensor under {key!r}. Its keys are {', '.join(tops[:20])}"
        )
    return found


def key_for(
    names: Collection[str], tensors: Collection[str], advice: str = "Choose one with --key"
) -> str:
    """Returns the prefix under which `tensors` has the most of a model's `names`."""
    counts: collections.Counter[str] = collections.Counter()
    for name in tensors:
        starts = (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        counts.update(name[:start] for start in starts if name[start:] in names)
    most = max(counts.values(), default=0)
    best = sorted(key for key in counts if counts[key] == most)
    if len(best) > 1:
        keys = " and ".join(key[:-1] or "the top" for key in best[:2])
        raise CheckpointError(f"it has such a model under both {keys}. {advice}")
    return best[0] if best else ""


def key_without_a_config(tensors: dict[str, LazyTensor]) -> str:
    """Guesses the model's prefix. In a plain state dict, `model.` is a part of the names."""
    if not any(each.is_nested or _OF_OPTIMIZERS.search(name) for name, each in tensors.items()):
        return ""
    for holder in _HOLDERS:
        if any(name.startswith(holder) for name in tensors):
            return holder
    raise CheckpointError("it holds more than a model. Say where that is with --key")
