"""Tells whether a model is as it was at its last walk, without walking it again.

A fingerprint records every input of `Walk`. Code that makes the walk read something more must add
that to `_rule_of`, or else clear `Walk.is_repeatable`.
"""

import functools
import operator
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from weightsync._model import computed, rwkv
from weightsync._model.module_kinds import ModuleKind, classify, derives
from weightsync._model.tensors import PLAIN, without_float8_wrapper
from weightsync._model.walk import Walk
from weightsync._native import Fingerprint, Rule, RuleKind

_OF_MODULES = (
    "_parameters",
    "_modules",
    "_non_persistent_buffers_set",
    "_forward_pre_hooks",
    "_state_dict_hooks",
    "_is_fsdp_managed_module",
    "peft_config",
)
_OF_ENGINES = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_OF_CONVOLUTIONS = ("groups", "stride", "padding", "dilation", "padding_mode")
_OF_PEFT_CONFIGS = ("bias", "init_lora_weights")
# PEFT's layers keep their switches under private names, so all attributes but these are recorded.
_NOT_OF_ADAPTERS = ("training", "_caches")
_ADAPTERS = (ModuleKind.LORA, ModuleKind.TOKENS, ModuleKind.MODULES_TO_SAVE)

_DLPACK = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)

_is_trained = operator.attrgetter("requires_grad")
_parts_of_dtensor = operator.attrgetter("_local_tensor", "_spec", "requires_grad")


def _rule_of(is_engine: bool, merges: bool, cls: type) -> Rule:
    if cls in PLAIN:  # an engine's bindings refer to the tensor objects themselves
        return Rule(RuleKind.TENSOR, read=None if merges else _is_trained, has_identity=is_engine)
    if issubclass(cls, DTensor):
        return Rule(RuleKind.ATTRIBUTES, read=_parts_of_dtensor)
    if issubclass(cls, torch.Tensor):
        return Rule(RuleKind.ATTRIBUTES, read=_master_weight_of)
    if issubclass(cls, torch.nn.Module):
        kind, _, framework = classify(cls)
        read = framework.layout_of if framework else None
        if kind in _ADAPTERS:
            return Rule(RuleKind.WHOLE_MODULE, _NOT_OF_ADAPTERS, read)
        names = _OF_MODULES + _OF_ENGINES * is_engine
        names += ("max_norm",) * issubclass(cls, torch.nn.Embedding)
        names += _OF_CONVOLUTIONS * issubclass(cls, torch.nn.modules.conv._ConvNd)
        return Rule(RuleKind.MODULE, names, read)
    if derives(cls, "peft", "PeftConfig"):
        return Rule(RuleKind.ATTRIBUTES, _OF_PEFT_CONFIGS)
    if issubclass(cls, Mapping) or hasattr(cls, "items"):  # such as TorchScript's tables
        return Rule(RuleKind.ATTRIBUTES, read=_entries_of)
    return Rule(RuleKind.IMMUTABLE if cls.__name__ == "DTensorSpec" else RuleKind.IDENTITY)


def _master_weight_of(tensor: torch.Tensor) -> object:
    inner = without_float8_wrapper(tensor)
    return None if inner is tensor else (inner, tensor.requires_grad)


def _entries_of(table: Any) -> object:
    return dict(table.items())


def fingerprint_of(model: object, is_engine: bool, merges: bool) -> Fingerprint:
    return Fingerprint(model, functools.partial(_rule_of, is_engine, merges), _DLPACK)


def is_repeatable(walk: Walk) -> bool:
    """Whether the same fingerprint gives the same walk.

    A walk that reads values, or that runs the user's code, has to be made for each version.
    """
    return walk.is_repeatable and not any(
        computed.may_rewrite(module) or rwkv.rescales(module.__class__)
        for module in walk.irregular.values()
    )


class WeakModules:
    """Modules by their prefixes. It does not keep a replaced module, or its weights, alive."""

    def __init__(self, modules: Mapping[str, Any]) -> None:
        self._references = {prefix: weakref.ref(module) for prefix, module in modules.items()}

    def get(self) -> dict[str, Any] | None:
        """Returns None if any of the modules has been freed."""
        modules = {prefix: reference() for prefix, reference in self._references.items()}
        return None if any(module is None for module in modules.values()) else modules
