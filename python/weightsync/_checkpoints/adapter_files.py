"""What makes a saved adapter one that PEFT loads."""

import copy
import math
import re
from typing import Any

from weightsync._describe import Description
from weightsync._errors import CheckpointError
from weightsync._tensors import ADAPTER, Info
from weightsync._walk import Walk
from weightsync._wrappers import own_class

# By the setting that an adapted layer has: what lies between it and its base's tensors.
_WRAPPING = {
    ".lora_scale": ".base_layer.",
    ".token_adapter.token_indices": ".token_adapter.base_layer.",
}


def _prefix_of(walk: Walk) -> str:
    """Of the module that PEFT wraps, from which its names count."""
    prefix, *others = walk.configs
    if others:
        raise CheckpointError(f"{prefix[:-1]} and {others[0][:-1]} both have adapters. Skip one")
    return prefix


def config_of(walk: Walk) -> Any:
    from peft.utils.other import get_pattern_key

    prefix = _prefix_of(walk)
    config = copy.deepcopy(walk.configs[prefix][walk.adapter_name()])
    if config.task_type is None:  # then AutoPeftModel looks here
        cls = own_class(type(walk.modules[prefix]))
        config.auto_mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    config.inference_mode = True
    if not hasattr(config, "rank_pattern"):
        return config

    def as_reloaded(patterns: dict[str, Any], name: str, default: float) -> Any:
        return patterns.get(get_pattern_key(sorted(patterns), name), default)

    # Saving sorts the patterns, of which the first match counts, and leaves out set_scale.
    ranks, alphas, is_right = {}, {}, True
    for name, layer in walk.lora_layers.items():
        name, rank = name.removeprefix(prefix), layer.r[walk.adapter_name()]
        alpha = layer.scaling[walk.adapter_name()] * (
            math.sqrt(rank) if config.use_rslora else rank
        )
        ranks[f"^{re.escape(name)}"], alphas[f"^{re.escape(name)}"] = rank, alpha
        is_right &= rank == as_reloaded(config.rank_pattern, name, config.r)
        is_right &= math.isclose(alpha, as_reloaded(config.alpha_pattern, name, config.lora_alpha))
    if not is_right:
        config.rank_pattern = config.rank_pattern | ranks
        config.alpha_pattern = config.alpha_pattern | alphas
    return config


def stored_names(
    manifest: list[Info], renamed: dict[str, str], described: Description
) -> dict[str, str]:
    """PEFT's files have the names in memory."""
    prefix, in_memory = _prefix_of(described.walk), {new: old for old, new in renamed.items()}
    infos = {name: info for info in manifest for name in info[0]}
    for name in sorted(described.walk.trained - described.names.skipped):
        info = infos.get(renamed.get(name, name))
        is_changed = name in described.names.moves or (info and info[2] == "F8_E4M3")
        if is_changed or not name.startswith(prefix):
            raise CheckpointError(
                f"{name} is trained whole, and PEFT would not load it from an adapter, as it is "
                f"{'stored in parts or in FP8' if is_changed else 'outside the PEFT model'}. "
                "Skip it, or save the merged model"
            )
    plain = {name: in_memory.get(name, name).removeprefix(prefix) for name in infos}
    wrapping = {
        own.removesuffix(suffix): segments
        for own in plain.values()
        for suffix, segments in _WRAPPING.items()
        if own.endswith(suffix)
    }
    stored = {}
    for name, own in plain.items():
        layer, _, last = own.rpartition(".")
        is_inside = infos[name][3] != ADAPTER and layer in wrapping
        stored[name] = "base_model.model." + (
            f"{layer}{wrapping[layer]}{last}" if is_inside else own
        )
    return stored
