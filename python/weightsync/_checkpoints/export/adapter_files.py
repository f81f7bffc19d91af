"""Computes the config and the tensor names that PEFT needs to load a saved adapter."""

import copy
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from weightsync._errors import CheckpointError
from weightsync._model.describe import Description
from weightsync._model.module_kinds import own_class
from weightsync._model.tensors import ADAPTER
from weightsync._model.user_wrappers import Wrapper
from weightsync._native import TensorInfo

# Maps the suffix of a setting that marks an adapted layer to the name segments between that layer
# and its base layer's tensors.
_WRAPPING = {
    ".lora_scale": ".base_layer.",
    ".token_adapter.token_indices": ".token_adapter.base_layer.",
}


class PeftNames:
    """The names that modules have in the model that PEFT will load the adapter into.

    That model is the base model, plus those of the user's wrappers that have a sidecar file. It has
    no other wrappers, although the trainer's model may have had them when PEFT chose its targets.
    """

    def __init__(
        self, described: Description, wrappers: Sequence[Wrapper], notes: Mapping[str, str]
    ) -> None:
        """`notes` describes the wrapped layers of all pipeline stages, as Conversions::wrappers."""
        self._described, self._walk = described, described.walk
        self._prefix, *others = self._walk.configs
        if others:
            raise CheckpointError(
                f"{self._prefix[:-1]} and {others[0][:-1]} both have adapters. Skip one"
            )
        self._transparent = [each.inner for each in wrappers if each.sidecar is None]
        inners = {each.sidecar: f"{each.inner}." for each in wrappers}
        # Maps the prefix of a wrapped layer to the name segments that its wrappers add.
        self._segments = {
            described.names.prefix + (layer and f"{layer}."): "".join(
                inners[sidecar] for sidecar, _ in json.loads(text)
            )
            for layer, text in notes.items()
        }
        if "peft_config" in vars(self._walk.modules[self._prefix]):
            self._segments.pop(self._prefix, None)  # that wrapper is outside the PEFT model

    def _peft_name(self, name: str) -> str:
        """Returns PEFT's name for a tensor, or for a module whose name ends in a dot."""
        path = self._prefix
        own = self._segments.get(path, "")
        for segment in re.findall(r"[^.]*\.|[^.]+$", name.removeprefix(path)):
            path += segment
            own += segment + self._segments.get(path, "")
        return own

    def config(self, manifest: list[TensorInfo], renamed: dict[str, str]) -> Any:
        config = copy.deepcopy(self._walk.configs[self._prefix][self._walk.adapter_name()])
        if config.task_type is None:  # AutoPeftModel then reads auto_mapping
            cls = own_class(type(self._walk.modules[self._prefix]))
            config.auto_mapping = {
                "base_model_class": cls.__name__,
                "parent_library": cls.__module__,
            }
        config.inference_mode = True
        if hasattr(config, "rank_pattern"):
            self._set_targets(config, list(_in_memory(manifest, renamed).values()))
            self._set_patterns(config)
        return config

    def _set_targets(self, config: Any, names: list[str]) -> None:
        from peft.tuners.tuners_utils import check_target_module_exists

        of_parameters = {
            name.rpartition(".")[0]
            for name, layer in self._walk.lora_layers.items()
            if "parameter_name" in vars(layer)
        }
        adapted = {n.removesuffix(".lora_scale") for n in names if n.endswith(".lora_scale")}
        layers = sorted(
            self._peft_name(f"{name}.")[:-1]
            for name in adapted - of_parameters
            if not name.endswith(".base_layer")
        )
        if config.target_modules and not all(check_target_module_exists(config, n) for n in layers):
            config.target_modules = layers
            config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
        trained = {name.rpartition(".")[0] for name in self._walk.trained}
        saved_whole = {
            name[: dot.start()] for name in trained for dot in re.finditer(r"\.|$", name)
        }
        for key, own in (
            ("modules_to_save", saved_whole),
            ("target_parameters", self._walk.lora_layers),
        ):
            if targets := getattr(config, key, None):
                found = [self._peft_name(f"{name}.")[:-1] for name in own]
                setattr(config, key, [n for each in targets for n in self._unwrapped(each, found)])

    def _unwrapped(self, target: str, names: list[str]) -> list[str]:
        """Expands a target into full names if it mentions a wrapper that the base model lacks."""
        bare = ".".join(part for part in target.split(".") if part not in self._transparent)
        if bare == target or any(f".{name}".endswith(f".{target}") for name in names):
            return [target]
        return sorted(name for name in names if f".{name}".endswith(f".{bare}")) or [target]

    def _set_patterns(self, config: Any) -> None:
        """Pins each layer's rank and alpha if the reloaded config would give other values.

        That can happen because saving sorts the patterns, of which PEFT uses the first match, and
        because the config does not reflect set_scale.
        """
        from peft.utils.other import get_pattern_key

        def as_reloaded(patterns: dict[str, Any], name: str, default: float) -> Any:
            return patterns.get(get_pattern_key(sorted(patterns), name), default)

        ranks, alphas, is_right = {}, {}, True
        adapter = self._walk.adapter_name()
        for name, layer in self._walk.lora_layers.items():
            name, rank = self._peft_name(f"{name}.")[:-1], layer.r[adapter]
            alpha = layer.scaling[adapter] * (math.sqrt(rank) if config.use_rslora else rank)
            ranks[f"^{re.escape(name)}"], alphas[f"^{re.escape(name)}"] = rank, alpha
            is_right &= rank == as_reloaded(config.rank_pattern, name, config.r)
            reloaded = as_reloaded(config.alpha_pattern, name, config.lora_alpha)
            is_right &= math.isclose(alpha, reloaded)
        if not is_right:
            config.rank_pattern = config.rank_pattern | ranks
            config.alpha_pattern = config.alpha_pattern | alphas

    def stored(
        self, manifest: list[TensorInfo], renamed: dict[str, str], allows_extra: bool
    ) -> tuple[dict[str, str], set[str]]:
        """Returns each tensor's name in PEFT's file, and the trained tensors outside the model."""
        infos = {name: info for info in manifest for name in info.names}
        names, extra = self._described.names, set()
        for name in sorted(self._walk.trained - names.skipped):
            info = infos.get(renamed.get(name, name))
            is_changed = name in names.moves or (info and info.dtype == "F8_E4M3")
            if not name.startswith(self._prefix):
                extra.add(renamed.get(name, name))
            if is_changed or (extra and not allows_extra):
                raise CheckpointError(
                    f"{name} is trained whole, and PEFT would not load it from an adapter, as it "
                    f"is {'stored in parts or in FP8' if is_changed else 'outside the PEFT model'}"
                    ". Skip it, or save the merged model"
                )
        in_memory = _in_memory(manifest, renamed)
        plain = {name: self._peft_name(in_memory[name]) for name in infos if name not in extra}
        wrapping = {
            own.removesuffix(suffix): segments
            for own in plain.values()
            for suffix, segments in _WRAPPING.items()
            if own.endswith(suffix)
        }
        stored = {}
        for name, own in plain.items():
            layer, _, last = own.rpartition(".")
            is_inside = infos[name].role != ADAPTER and layer in wrapping
            stored[name] = "base_model.model." + (
                f"{layer}{wrapping[layer]}{last}" if is_inside else own
            )
        return stored, extra


def _in_memory(manifest: list[TensorInfo], renamed: dict[str, str]) -> dict[str, str]:
    """Maps each name in the manifest to the tensor's name in memory, which PEFT's files use."""
    old_names = {new: old for old, new in renamed.items()}
    return {name: old_names.get(name, name) for info in manifest for name in info.names}
