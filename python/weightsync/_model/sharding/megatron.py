"""Refuses Megatron-Core's shards, which are plain tensors and would pass for a whole model.

frameworks/megatron.py reads a GPTModel's shards, and does not come here.
"""

import sys
from collections.abc import Iterable
from typing import Any

from weightsync._errors import Error
from weightsync._model.module_kinds import derives

_PARALLELISMS = {
    "tensor_model_parallel_size": "tensor",
    "pipeline_model_parallel_size": "pipeline",
    "expert_model_parallel_size": "expert",
    "expert_tensor_parallel_size": "expert tensor",
}


def require_unsplit(modules: Iterable[Any]) -> None:
    if "megatron.core" not in sys.modules:
        return
    for module in modules:
        config = module.__dict__.get("config")
        if not derives(type(config), "megatron.core.model_parallel_config", "ModelParallelConfig"):
            continue
        for setting, kind in _PARALLELISMS.items():
            if (size := getattr(config, setting, None) or 1) > 1:
                raise Error(
                    f"the {type(module).__name__} is split over {size} ranks by Megatron's {kind} "
                    "parallelism, whose shards weightsync reads only to publish or export a "
                    "GPTModel. Use Megatron's own checkpoints to resume"
                )
