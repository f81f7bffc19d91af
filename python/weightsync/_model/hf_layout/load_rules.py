"""How a checkpoint's tensors may differ from a model's, as from_pretrained allows it."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from weightsync._model.module_kinds import is_diffusers, is_pretrained
from weightsync._native import LoadRules, Rename

# What transformers 4 renames in every checkpoint. transformers 5 lists these with its other rules.
_OF_TRANSFORMERS = (
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
    (r"\.weight_g$", ".parametrizations.weight.original0"),
    (r"\.weight_v$", ".parametrizations.weight.original1"),
)
_OF_DIFFUSERS = (
    (r"\.query\.", ".to_q."),
    (r"\.key\.", ".to_k."),
    (r"\.value\.", ".to_v."),
    (r"\.proj_attn\.", ".to_out.0."),
)


def load_rules_of(model: Any) -> LoadRules:
    if is_pretrained(model):
        prefix, renames = model.base_model_prefix, tuple(_renames(model))
        return LoadRules(prefix, ignored_by(model), renames, embeddings_of(model), True)
    if is_diffusers(model):
        return LoadRules("", ignored_by(model), tuple(_renames(model)), (), True)
    # If a module only holds a model, its exported names lack the prefix of that child.
    for name, child in model.named_children() if hasattr(model, "named_children") else ():
        for inner in child.modules():
            if is_pretrained(inner) or is_diffusers(inner):
                return LoadRules(name, ignored_by(inner), tuple(_renames(inner)), (), False)
    return LoadRules("", (), (), (), False)


def ignored_by(model: Any) -> tuple[str, ...]:
    """Returns patterns for the tensors that a checkpoint may have and the model does not use."""
    ignored = sorted(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
    buffers = [name for name, _ in model.named_buffers()]
    # Old checkpoints store these buffers, which models now compute.
    for name, pattern in (
        ("rotary_emb.inv_freq", r"rotary_emb\.inv_freq$"),
        ("position_ids", r"(^|\.)position_ids$"),
    ):
        if any(buffer.endswith(name) for buffer in buffers):
            ignored.append(pattern)
    return tuple(ignored)


def loading_transforms(model: Any) -> list[Any] | None:
    """Returns transformers 5's rules for loading the model, or None for other libraries."""
    if not is_pretrained(model) or "transformers.core_model_loading" not in sys.modules:
        return None
    from transformers.conversion_mapping import get_model_conversion_mapping

    return list(get_model_conversion_mapping(model))


def fixed_renames(model: Any) -> tuple[tuple[str, str], ...]:
    """Returns the built-in renames, for a model that has no `loading_transforms`."""
    return (
        _OF_DIFFUSERS if is_diffusers(model) else _OF_TRANSFORMERS if is_pretrained(model) else ()
    )


def _renames(model: Any) -> Iterator[Rename]:
    transforms = loading_transforms(model)
    if transforms is None:
        yield from (Rename("", *rule) for rule in fixed_renames(model))
    for rule in transforms or ():
        if type(rule).__name__ not in ("WeightRenaming", "PrefixChange"):
            continue  # the others do more than replace a pattern
        replacement = rule.target_patterns[0].replace("$", "$$").replace(r"\1", "$01")
        for source in sorted(rule.source_patterns, key=len, reverse=True):
            pattern = source.replace("*.", r".*\.")
            pattern += r"(?!\w)" if re.search(r"[^\W_]$", source) else ""
            yield from (Rename(scope, pattern, replacement) for scope in _scopes(rule, pattern))


def _scopes(rule: Any, pattern: str) -> list[str]:
    """A sub-model's rule applies to names with the base model's prefix, and to those without."""
    scope = getattr(rule, "scope_prefix", None)
    if scope is None or not (scope or pattern.startswith("^")):
        return [""]
    own = f"{scope}." if scope else ""
    return [f"{rule.base_model_prefix}.{own}", own] if rule.base_model_prefix else [own]


def embeddings_of(model: Any) -> tuple[str, ...]:
    """The names of the two weights that tie_word_embeddings ties."""
    if not getattr(model, "_tied_weights_keys", None):
        return ()
    with contextlib.suppress(AttributeError, NotImplementedError):
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        names = {id(module): name for name, module in model.named_modules()}
        if all(id(layer) in names for layer in layers):
            return tuple(f"{names[id(layer)]}.weight" for layer in layers)
    return ()
