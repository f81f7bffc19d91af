"""How a checkpoint's tensors may differ from a model's, as from_pretrained allows it."""

from typing import Any, NamedTuple


class LoadRules(NamedTuple):
    """As in sync/load_rules.h."""

    prefix: str = ""
    ignored: tuple[str, ...] = ()
    renames: tuple[tuple[str, str, str], ...] = ()


def load_rules_of(model: Any) -> LoadRules:
    if not hasattr(model, "base_model_prefix"):
        return LoadRules()
    ignored = sorted(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
    buffers = [name for name, _ in model.named_buffers()]
    # Old checkpoints store these buffers, which models now compute.
    for name, pattern in (
        ("rotary_emb.inv_freq", r"rotary_emb\.inv_freq$"),
        ("position_ids", r"(^|\.)position_ids$"),
    ):
        if any(buffer.endswith(name) for buffer in buffers):
            ignored.append(pattern)
    return LoadRules(model.base_model_prefix, tuple(ignored))
