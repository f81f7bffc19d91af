"""Layers whose forward pass uses a weight that is computed from other tensors, its sources.

Pruning, weight norm, parametrizations and fake quantisation do that. A plain engine and a
checkpoint need the computed weight. An engine that is built like the trainer needs the sources.
Sources are sent under names that no plain layer has, so the two cases are never confused.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from weightsync._errors import Mismatch
from weightsync._model import state_dict_hooks
from weightsync._model.module_kinds import is_pretrained, own_class
from weightsync._model.on_meta import built_from
from weightsync._model.tensors import PARAMETER, Shard

if TYPE_CHECKING:
    from weightsync._model.walk import Entry, Walk

_WEIGHT_QUANTISERS = ("weight_fake_quantizer", "weight_fake_quant")  # torchao's, and torch's
_INPUT_QUANTISERS = ("activation_fake_quantizer", "activation_post_process")
_REPARAMETRISING = (BasePruningMethod, WeightNorm, SpectralNorm)


class ComputedWeight(NamedTuple):
    name: str
    by: str  # the method, worded for an error message
    sources: tuple[str, ...]  # the tensors that it replaces: names, or prefixes ending in a dot
    compute: Callable[[], torch.Tensor] | None  # None if no plain weight is equivalent


@functools.lru_cache(maxsize=1024)
def may_compute(cls: type) -> bool:
    """Whether a module of this class must be inspected even if it has no hooks."""
    names = [owner.__name__ for owner in cls.__mro__]
    return (
        any(name.startswith("Parametrized") or "FakeQuant" in name for name in names)
        or ".qat" in cls.__module__
        or state_dict_hooks.overrides_saving(cls)
    )


def may_rewrite(module: Any) -> bool:
    """Whether `rewrite` may find something to compute in this module."""
    return (
        may_compute(module.__class__)
        or "parametrizations" in module._modules
        or any(isinstance(hook, _REPARAMETRISING) for hook in module._forward_pre_hooks.values())
        or any(map(state_dict_hooks.is_user_code, module._state_dict_hooks.values()))
    )


def rewrite(walk: "Walk", computes: bool) -> bool:
    """Makes `walk.entries` list the computed weights if `computes`, and otherwise their sources.

    Returns whether the model has any computed weights.
    """
    if not walk.merges:
        return False  # the base weights are not sent
    found = [
        each
        for prefix, module in reversed(walk.irregular.items())
        for each in (*_reparametrised(walk, prefix, module), *_fake_quantised(walk, prefix, module))
    ]
    replaced = {each.name: _value_of(walk, each) for each in found} if computes else {}
    if found:
        walk.entries = list(
            _with_computed(walk.entries, found, replaced) if computes else _marked(walk, found)
        )
    return state_dict_hooks.rewrite(walk, computes) or bool(found)


def _is_source(name: str, computed: ComputedWeight) -> bool:
    return any(
        name == each or (each[-1] == "." and name.startswith(each)) for each in computed.sources
    )


def _with_computed(
    entries: list["Entry"], found: list[ComputedWeight], values: dict[str, torch.Tensor]
) -> Iterator["Entry"]:
    """Yields the entries, with each computed weight in place of its sources."""
    by_layer: dict[str, list[ComputedWeight]] = {}
    for each in found:
        by_layer.setdefault(each.name.rpartition(".")[0], []).append(each)
    for entry in entries:
        parts = entry[0].split(".")
        nearby = (c for end in range(len(parts)) for c in by_layer.get(".".join(parts[:end]), ()))
        owner = next((each for each in nearby if _is_source(entry[0], each)), None)
        if owner is None:
            yield entry
        elif owner.name in values:
            yield owner.name, values.pop(owner.name), PARAMETER, ()


def _marked(walk: "Walk", found: list[ComputedWeight]) -> Iterator["Entry"]:
    """Renames fake-quantised weights. Other kinds of source already have distinct names."""
    marks = {each.name: f"{each.name} (before fake quantisation)" for each in found}
    return ((marks.get(name, name), *rest) for name, *rest in walk.entries)  # type: ignore[misc]


def _value_of(walk: "Walk", computed: ComputedWeight) -> torch.Tensor:
    if computed.compute is None:
        raise Mismatch(
            f"{computed.name} is subject to {computed.by}, which weightsync cannot turn into a "
            "plain weight, so a plain engine or a checkpoint would compute something else. "
            "Build the engine in the same way. To publish or save the tensors as they are, pass "
            "model.state_dict in place of the model"
        )
    with torch.no_grad():
        return computed.compute().detach()


def _is_whole(walk: "Walk", module: Any) -> bool:
    values = (v for inner in module.modules() for v in walk.parameters_of(inner).values())
    return not any(isinstance(value, Shard | DTensor) for value in values)


def _reparametrised(walk: "Walk", prefix: str, module: Any) -> Iterator[ComputedWeight]:
    for name, by, sources, compute in _reparametrisations_of(module):
        if _is_added_to_a_pretrained_model(walk, prefix, name):
            sources = tuple(prefix + each for each in sources)
            if _is_whole(walk, module):
                yield ComputedWeight(prefix + name, by, sources, compute)
            else:
                yield ComputedWeight(prefix + name, f"{by} on its shards", sources, None)


def _reparametrisations_of(module: Any) -> Iterator[ComputedWeight]:
    for hook in module._forward_pre_hooks.values():
        if not isinstance(hook, _REPARAMETRISING):
            continue
        name = hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
        sources = tuple(f"{name}_{end}" for end in ("orig", "mask", "g", "v", "u"))
        if isinstance(hook, BasePruningMethod):
            compute = functools.partial(hook.apply_mask, module)
            yield ComputedWeight(name, "pruning", sources, compute)
        elif isinstance(hook, WeightNorm):
            compute = functools.partial(hook.compute_weight, module)
            yield ComputedWeight(name, "weight_norm", sources, compute)
        else:
            compute = functools.partial(hook.compute_weight, module, do_power_iteration=False)
            yield ComputedWeight(name, "spectral_norm", sources, compute)
    for name, steps in getattr(module._modules.get("parametrizations"), "_modules", {}).items():
        compute = functools.partial(_in_eval_mode, steps)
        yield ComputedWeight(name, "a parametrization", (f"parametrizations.{name}.",), compute)


def _in_eval_mode(module: Any, *inputs: torch.Tensor) -> Any:
    """Runs a copy of the module, as spectral norms and quantisers update their own state."""
    shared = {id(parameter): parameter for parameter in module.parameters()}
    return copy.deepcopy(module, shared).eval()(*inputs)


# For each model, the state-dict keys that its class builds from the config alone.
_BUILT: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


def _is_added_to_a_pretrained_model(walk: "Walk", prefix: str, name: str) -> bool:
    """Whether the user has added this reparametrisation to a transformers model.

    If the model's own class builds the layer that way, it loads the sources as they are.
    """
    within = (each for each in walk.modules.items() if prefix.startswith(each[0]))
    start, model = next((each for each in within if is_pretrained(each[1])), ("", None))
    if model is None:
        return False
    if model not in _BUILT:
        _BUILT[model] = set()
        with contextlib.suppress(Exception):  # its constructor may take more than a config
            _BUILT[model] = set(built_from(model.config, own_class(type(model))).state_dict())
    return prefix.removeprefix(start) + name in _BUILT[model]


def _is_on(quantiser: Any) -> bool:
    return (
        quantiser is not None
        and any("FakeQuant" in each.__name__ for each in type(quantiser).__mro__)
        and all(getattr(quantiser, name, True) for name in ("enabled", "fake_quant_enabled"))
    )


def _fake_quantised(walk: "Walk", prefix: str, module: Any) -> Iterator[ComputedWeight]:
    children = module._modules
    quantiser = next((children[n] for n in _WEIGHT_QUANTISERS if _is_on(children.get(n))), None)
    of_inputs = any(_is_on(children.get(name)) for name in _INPUT_QUANTISERS)
    if quantiser is None and not of_inputs:
        return
    weight = walk.parameters_of(module).get("weight")
    sources = (f"{prefix}weight", *(f"{prefix}{name}." for name in _WEIGHT_QUANTISERS))
    if of_inputs:
        yield ComputedWeight(sources[0], "fake quantisation of its layer's inputs", sources, None)
    elif isinstance(weight, torch.Tensor):
        compute = functools.partial(_quantise, quantiser, weight)
        yield ComputedWeight(sources[0], "fake quantisation", sources, compute)
    else:
        yield ComputedWeight(sources[0], "fake quantisation under FSDP1", sources, None)


def _quantise(quantiser: Any, weight: torch.Tensor) -> Any:
    if not isinstance(weight, DTensor):
        return _in_eval_mode(quantiser, weight)
    # A group of values that share a scale may straddle ranks. Each rank keeps only its shard.
    whole = _in_eval_mode(quantiser, weight.full_tensor())
    return distribute_tensor(whole, weight.device_mesh, weight.placements).clone()


def quantisers_of(walk: "Walk", start: str) -> dict[str, str]:
    """Returns each fake quantiser's settings, to compare when both sides hold the sources."""
    return {
        prefix.removeprefix(start) + name: repr(
            getattr(quantiser, "config", type(quantiser).__name__)
        )
        for prefix, module in walk.irregular.items()
        for name in (*_WEIGHT_QUANTISERS, *_INPUT_QUANTISERS)
        if _is_on(quantiser := module._modules.get(name))
    }
