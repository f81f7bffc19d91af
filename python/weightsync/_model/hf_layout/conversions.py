"""Finds how `save_pretrained` would store a model's tensors, by tracing transformers' own rules."""

import contextlib
import math
import re
import sys
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch

from weightsync._errors import Error
from weightsync._model.hf_layout.parts import Numbers, Part
from weightsync._model.hf_layout.tracing import Traced
from weightsync._model.module_kinds import own_class

_LOADING = "transformers.core_model_loading"


class Move(NamedTuple):
    """Says that a part of a model's tensor is stored in the checkpoint's tensor `name`."""

    name: str
    shape: Numbers
    part: Part


Stored = str | list[Move]  # only a name, if the layout is unchanged


def stored_forms(
    modules: Mapping[str, Any], shapes: Mapping[str, Sequence[int]], transposed: Container[str]
) -> dict[str, Stored]:
    """Returns how each tensor is stored. `modules` are by unwrapped name, and the root's is ""."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            traced = {name: Traced.of(name, shape) for name, shape in shapes.items()}
            traced |= {
                name: cast(Traced, each.T) for name, each in traced.items() if name in transposed
            }
            if loading := sys.modules.get(_LOADING):
                saved = loading.revert_weight_conversion(_stand_in(modules, traced), traced)
            else:
                saved = {_name_in_transformers_4(modules[""], n): t for n, t in traced.items()}
        return layouts_from_trace(saved, shapes)
    except Exception as error:  # a rule may raise anything
        raise Error(
            f"weightsync cannot follow how transformers stores a "
            f"{own_class(type(modules[''])).__name__}: {error}"
        ) from error


def layouts_from_trace(
    saved: Mapping[str, Traced], shapes: Mapping[str, Sequence[int]]
) -> dict[str, Stored]:
    moves: dict[str, list[Move]] = {name: [] for name in shapes}
    counts: Counter[str] = Counter()
    for name, tensor in saved.items():
        for part in tensor.parts:
            moves[part.source].append(Move(name, tuple(tensor.shape), part))
            counts[part.source] += math.prod(part.extents)
    forms: dict[str, Stored] = {}
    for name, own in moves.items():
        if counts[name] != math.prod(shapes[name]):
            raise ValueError(f"its rules do not store each element of {name} once")
        is_whole = len(own) == 1 and own[0].shape == tuple(shapes[name])
        if is_whole and own[0].part.is_in_order():
            forms[name] = own[0].name
        else:
            forms[name] = sorted(own, key=lambda move: move.part.offsets) or name
    return forms


def _stand_in(modules: Mapping[str, Any], traced: Mapping[str, Traced]) -> Any:
    """Returns a stand-in for the model that looks unwrapped, unsharded and unquantised."""
    shadows: dict[str, Any] = {}
    for name, module in modules.items():
        shadows[name] = object.__new__(own_class(type(module)))
        vars(shadows[name]).update(vars(module))
    root = shadows[""]
    vars(root).update(named_modules=shadows.items, get_parameter=traced.__getitem__)
    vars(root)["modules"] = shadows.values
    rules = getattr(root, "_weight_conversions", None) or ()
    if not all(_only_moves(step) for rule in rules for step in getattr(rule, "operations", ())):
        # A quantiser's rules would convert back to its codes, but weightsync stores the values that
        # the model computes with.
        kept = [rule for rule in rules if type(rule).__name__ == "PrefixChange"]
        vars(root)["_weight_conversions"] = kept + _default_rules(root)
    return root


def _only_moves(step: Any) -> bool:
    name = type(step).__name__
    return not type(step).__module__.startswith("transformers.integrations") and (
        "Dequantize" not in name
    )


def _default_rules(model: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model, add_legacy=False)
    return [rule for rule in rules if type(rule).__name__ != "PrefixChange"]


def _name_in_transformers_4(model: Any, name: str) -> str:
    """Returns the stored name, by inverting the class's map of stored to in-memory names."""
    families = getattr(sys.modules["transformers.modeling_utils"], "VLMS", ())
    classes = [cls.__name__.lower() for cls in type(model).__mro__]
    if not any(family in cls for family in families for cls in classes):
        return name
    for stored, in_memory in model._checkpoint_conversion_mapping.items():
        with contextlib.suppress(re.error):
            if re.search(in_memory, name):
                return re.sub(in_memory, re.sub(r"^\^|\(.*\)", "", stored), name)
    return name
