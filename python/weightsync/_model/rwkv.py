"""RWKV divides some of its weights in place at its first forward pass in eval mode."""

from typing import TYPE_CHECKING, Any

import torch

from weightsync._errors import Error
from weightsync._model.tensors import Shard

if TYPE_CHECKING:
    from weightsync._model.walk import Walk

_FLAG = "layers_are_rescaled"


def rescales(cls: type) -> bool:
    return hasattr(cls, "_rescale_layers")


def undo_rescaling(walk: "Walk") -> None:
    """Lists a trainer's weights as they were before the division, as an engine expects them."""
    factors = {
        f"{prefix}blocks.{block}.{layer}.weight": 2 ** (block // every) if vars(model)[_FLAG] else 1
        for prefix, model in walk.irregular.items()
        if _FLAG in vars(model) and (every := model.config.rescale_every) > 0
        for block in range(every, len(model.blocks))
        for layer in ("attention.output", "feed_forward.value")
    }
    for index, (name, value, role, changes) in enumerate(walk.entries if factors else ()):
        factor = factors.get(name)
        if factor and (changes or not isinstance(value, torch.Tensor | Shard)):
            raise Error(
                f"RWKV rescales {name} in eval mode, and its adapter or quantisation "
                "differently, so no plain weight gives the same result. Set rescale_every=0"
            )
        if factor and factor > 1:
            held: Any = value
            if isinstance(held, Shard):
                held = held._replace(local=held.local.detach() * factor)
            else:
                held = held.detach() * factor
            walk.entries[index] = name, held, role, changes


def note_new_weights(model: Any) -> None:
    """Makes the engine's next forward pass rescale the new weights."""
    if _FLAG in vars(model):
        setattr(model, _FLAG, False)
