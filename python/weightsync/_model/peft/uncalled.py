"""Adapters that are bypassed, because the parent reads the layer's weight and never calls it.

Mamba does that with `dt_proj`, and `MultiheadAttention` with `out_proj`.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from weightsync._errors import Error
from weightsync._model.module_kinds import library_of, own_class
from weightsync._model.peft.adapters import Change, Lora
from weightsync._model.source import AttrUse, uses_in_forward, uses_of
from weightsync._model.tensors import Shard

# The values of init_lora_weights under which an adapter adds nothing until it is trained.
_STARTS_AT_ZERO = (True, "gaussian", "eva")


@functools.lru_cache(maxsize=4096)
def reads_of_weight(parent: type, child: str) -> list[AttrUse]:
    """Returns the places where the parent's forward pass may use the child's weight directly."""
    uses = uses_in_forward(parent, child)
    return [use for use in uses if use.reads_weight() and use.is_reached(None) is not False]


def effective_changes(
    parent: Any, child: str, name: str, changes: Sequence[Change], configs: Iterable[Any]
) -> Sequence[Change]:
    """Returns the changes to merge into the child's weight. Raises if the source is ambiguous."""
    cls = own_class(type(parent))
    reads = {use.is_reached(parent) for use in reads_of_weight(cls, child)}
    if reads <= {False}:
        return changes
    is_called = any(u.calls() and u.is_reached(parent) is not False for u in uses_of(cls, child))
    if not is_called and library_of(cls) in ("torch", "transformers"):
        return ()
    # Suppose that the child is called for some inputs. An adapter that started at zero and has
    # changed must then have been called. torch's own layers read the weight only on a fast path for
    # inference.
    starts = [getattr(config, "init_lora_weights", True) for config in configs]
    has_been_called = library_of(cls) == "torch" or all(each in _STARTS_AT_ZERO for each in starts)
    if is_called and True not in reads and has_been_called:
        return changes
    if all(isinstance(change, Lora) and _is_zero(change) for change in changes):
        return changes
    raise Error(
        f"{cls.__name__} computes with {name} directly, which leaves out the adapter on that "
        f"layer, so no merged weight gives the same result. Leave {child} out of target_modules"
    )


def _is_zero(lora: Lora) -> bool:
    """Checks only this rank's shard. If another rank refuses, its error reaches all ranks."""
    return lora.magnitude is None and not (_local(lora.a).any() and _local(lora.b).any())


def _local(value: Any) -> Any:
    return value.local if isinstance(value, Shard) else getattr(value, "_local_tensor", value)
