"""Refuses trainers whose optimizer steps a master copy of the weights, which resume state lacks.

The first step after a resume would overwrite the model with that copy of the initial weights.
"""

from collections.abc import Iterator
from typing import Any

import torch

from weightsync._checkpoints.state.holdings import Holdings
from weightsync._errors import CheckpointError
from weightsync._model.module_kinds import derives, library_of

# DeepSpeed sets these on the parameters that ZeRO or its bf16 optimizer has taken over.
_MARKS = ("_hp_mapping", "ds_id")
_ADVICE = (
    "Use the engine's own save_checkpoint and load_checkpoint, or take the weights alone by "
    "resume(folder, model, weights_only=True) before deepspeed.initialize"
)


def _is_deepspeeds_optimizer(value: Any) -> bool:
    return derives(
        type(value), "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"
    ) or derives(type(value), "accelerate.utils.deepspeed", "DeepSpeedOptimizerWrapper")


def refuse_deepspeed_state(path: str, value: Any) -> None:
    if _is_deepspeeds_optimizer(value):
        raise CheckpointError(
            f"state[{path!r}] is an optimizer of DeepSpeed's, whose master weights and moments "
            f"weightsync cannot save or restore. {_ADVICE}"
        )


def _engines_around(module: Any) -> Iterator[Any]:
    """Yields the module itself, and the DeepSpeed engines that have hooked into it."""
    yield module
    for hook in module._forward_hooks.values():
        if library_of(hook) == "deepspeed":
            cells = (cell.cell_contents for cell in getattr(hook, "__closure__", None) or ())
            yield from (each for each in cells if isinstance(each, torch.nn.Module))


def refuse_master_copies(holdings: Holdings) -> None:
    """Raises if DeepSpeed has taken over a model that is about to be loaded into."""
    for _, module in holdings.modules:
        marks = (hasattr(each, mark) for each in module._parameters.values() for mark in _MARKS)
        optimizers = (vars(each).get("optimizer") for each in _engines_around(module))
        if any(marks) or any(map(_is_deepspeeds_optimizer, optimizers)):
            raise CheckpointError(
                "cannot resume a model that DeepSpeed has initialised, as the next step would put "
                f"its optimizer's master copy of the old weights back. {_ADVICE}"
            )
