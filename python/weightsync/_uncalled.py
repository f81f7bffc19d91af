"""Adapters on a layer whose parent computes with the layer's weight, and so passes the adapter by.

Mamba does that with `dt_proj`, and `MultiheadAttention` with `out_proj`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from weightsync._adapters import Change, Lora
from weightsync._errors import Error
from weightsync._source import uses_in
from weightsync._tensors import Shard
from weightsync._wrappers import library_of

# The values of init_lora_weights under which an adapter adds nothing until it is trained.
_STARTS_AT_ZERO = (True, "gaussian", "eva")


def is_passed_by(parent: type, child: str) -> bool:
    return child in uses_in(parent).weight_read


def changes_that_count(
    parent: type, child: str, name: str, changes: Sequence[Change], configs: Iterable[Any]
) -> Sequence[Change]:
    """Those to merge, for a child that `is_passed_by`. Refuses where the source does not tell."""
    uses, library = uses_in(parent), library_of(parent)
    if child not in uses.called and library in ("torch", "transformers"):
        return ()
    is_either_way = child in uses.called and child not in uses.weight_always_read
    starts = [getattr(config, "init_lora_weights", True) for config in configs]
    # In one branch or the other, an adapter that has moved from zero must have been called. torch's
    # own layers read the weight only on a fast path for inference.
    if is_either_way and (library == "torch" or all(each in _STARTS_AT_ZERO for each in starts)):
        return changes
    if all(isinstance(change, Lora) and _is_zero(change) for change in changes):
        return changes
    raise Error(
        f"{parent.__name__} computes with {name} directly, which leaves out the adapter on that "
        f"layer, so no merged weight gives the same result. Leave {child} out of target_modules"
    )


def _is_zero(lora: Lora) -> bool:
    """On this rank. Another rank's refusal reaches all."""
    return lora.magnitude is None and not (_local(lora.a).any() and _local(lora.b).any())


def _local(value: Any) -> Any:
    return value.local if isinstance(value, Shard) else getattr(value, "_local_tensor", value)
