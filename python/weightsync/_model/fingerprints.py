"""Tells whether a model is as it was at its last walk, without walking it again.

A fingerprint records every input of `Walk`. Code that makes the walk read something more must add
that to `_rule_of`, or else clear `Walk.is_repeatable`.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Mapping, MutableSequence, MutableSet
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Placement

from weightsync._model import bitsandbytes, computed, rwkv
from weightsync._model.frameworks.converted import Converted
from weightsync._model.module_kinds import ModuleKind, classify, derives
from weightsync._model.sharding import deepspeed, stated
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
_NOT_OF_ADAPTERS = (
    *("training", "_caches"),
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),  # set by requests that name adapters
    *("scaling", "token_indices"),  # `_settings_of` reads these
)
_SWITCHES = ("_active_adapter", "_disable_adapters")
_ADAPTERS = (ModuleKind.LORA, ModuleKind.TOKENS, ModuleKind.MODULES_TO_SAVE)

_DLPACK = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)

_is_trained = operator.attrgetter("requires_grad")
_PARTS_OF_DTENSORS = ("_local_tensor", "_spec", "_spec.placements", "_spec.tensor_meta")


class FingerprintOptions(NamedTuple):
    """Chooses the optional parts of a fingerprint, which only some walks depend on."""

    is_engine: bool
    reads_requires_grad: bool
    follows_active_adapter: bool


def _rule_of(options: FingerprintOptions, cls: type) -> Rule:
    if cls in PLAIN:  # an engine's bindings refer to the tensor objects themselves
        read: Any = _is_trained if options.reads_requires_grad else None
        if cls is torch.nn.Parameter and deepspeed.has_partitioned():
            read = _with_partition if read else deepspeed.partition_of
        return Rule(RuleKind.TENSOR, read=read, has_identity=options.is_engine)
    if issubclass(cls, DTensor):
        parts = _PARTS_OF_DTENSORS + ("requires_grad",) * options.reads_requires_grad
        return Rule(RuleKind.ATTRIBUTES, read=operator.attrgetter(*parts))
    if issubclass(cls, torch.Tensor):
        return Rule(RuleKind.ATTRIBUTES, read=_master_weight_of)
    if issubclass(cls, torch.nn.Module):
        return _rule_of_module(options, cls)
    if issubclass(cls, stated.Shard):
        return Rule(RuleKind.ATTRIBUTES, ("name", "tensor", "shape", "offsets", "flat_offset"))
    if issubclass(cls, Converted):
        return Rule(RuleKind.ATTRIBUTES, ("parts",))
    if derives(cls, "peft", "PeftConfig"):
        return Rule(RuleKind.ATTRIBUTES, _OF_PEFT_CONFIGS)
    if issubclass(cls, Mapping) or hasattr(cls, "items"):  # such as TorchScript's tables
        return Rule(RuleKind.ATTRIBUTES, read=_entries_of)
    is_value = issubclass(cls, Number | str | Placement)
    if is_value or cls.__name__ in ("DTensorSpec", "TensorMeta"):
        return Rule(RuleKind.IMMUTABLE)
    if issubclass(cls, MutableSequence | MutableSet):
        return Rule(RuleKind.ATTRIBUTES, read=list)
    return Rule(RuleKind.IDENTITY)


def _rule_of_module(options: FingerprintOptions, cls: type) -> Rule:
    kind, _, framework = classify(cls)
    read: Callable[[Any], object] | None = framework.layout_of if framework else None
    if kind in _ADAPTERS:
        left_out = _NOT_OF_ADAPTERS + _SWITCHES * (not options.follows_active_adapter)
        return Rule(RuleKind.WHOLE_MODULE, left_out, functools.partial(_settings_of, read))
    if kind is ModuleKind.QUANTISED and options.is_engine:
        read = bitsandbytes.addresses_of
    names = _OF_MODULES + _OF_ENGINES * options.is_engine
    names += ("max_norm",) * issubclass(cls, torch.nn.Embedding)
    names += _OF_CONVOLUTIONS * issubclass(cls, torch.nn.modules.conv._ConvNd)
    return Rule(RuleKind.MODULE, names, read)


def _settings_of(layout_of: Callable[[Any], object] | None, layer: Any) -> object:
    """Reads an adapter layer's numbers by value, as they may be in tensors or arrays."""
    held = layer.__dict__
    return (
        {name: float(scale) for name, scale in held.get("scaling", {}).items()},
        {name: list(map(int, rows)) for name, rows in held.get("token_indices", {}).items()},
        layout_of and layout_of(layer),
    )


def _with_partition(parameter: torch.nn.Parameter) -> object:
    return parameter.requires_grad, deepspeed.partition_of(parameter)


def _master_weight_of(tensor: torch.Tensor) -> object:
    inner = without_float8_wrapper(tensor)
    return None if inner is tensor else (inner, tensor.requires_grad)


def _entries_of(table: Any) -> object:
    return dict(table.items())


def fingerprint_of(model: object, options: FingerprintOptions) -> Fingerprint:
    return Fingerprint(model, functools.partial(_rule_of, options), _DLPACK)


def is_repeatable(walk: Walk) -> bool:
    """Whether the same fingerprint gives the same walk of a trainer.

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
