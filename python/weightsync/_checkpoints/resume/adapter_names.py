"""Loads a saved adapter into an adapter of the model that has another name."""

import re
from collections.abc import Mapping
from typing import Any

from weightsync._checkpoints.state.holdings import Holdings, RawTensor
from weightsync._errors import Error, Mismatch

# Maps the name of each of the model's adapters to the name of the saved adapter to load into it.
AdapterMapping = Mapping[str, str]

_IN_A_TENSOR = re.compile(r"\.(?:lora_\w+|modules_to_save|trainable_tokens_\w+)\.([^.]+)")
_IN_A_SETTING = re.compile(r"adapter\.(.+)\.(\w+)")  # a key of Entries.settings


def check_option(adapters: Any, weights_only: bool | str) -> None:
    if adapters is None:
        return
    names = [*adapters, *adapters.values()] if isinstance(adapters, Mapping) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise Error(f"adapters must be a dict such as {{'default': 'reference'}}, not {adapters!r}")
    if len(set(adapters.values())) < len(adapters):
        raise Error(f"adapters names one adapter of the model twice: {adapters!r}")
    if not weights_only:
        raise Error("adapters needs weights_only, as an optimizer's state belongs to its adapter")


def active_in(holdings: Holdings) -> str | None:
    names = (vars(module).get("active_adapter") for _, module in holdings.modules)
    active = next((name for name in names if isinstance(name, str)), None)
    configs = (vars(module).get("peft_config") for _, module in holdings.modules)
    own: Mapping[str, Any] = next(filter(None, configs), {})
    return active or (next(iter(own)) if len(own) == 1 else None)


def sources_for(
    holdings: Holdings,
    settings: Mapping[str, Any],
    saved_settings: Mapping[str, Any],
    asked: Mapping[str, str] | None,
) -> dict[str, str]:
    """Decides which saved adapter goes into which of the model's. `asked` is the user's choice.

    The result is empty if each adapter loads the saved adapter of its own name. If the two sides
    have no name in common, the checkpoint's only adapter goes into the active adapter.
    """
    own, saved = _adapters_in(settings), _adapters_in(saved_settings)
    if asked is None:
        active = active_in(holdings)
        return {active: min(saved)} if active and len(saved) == 1 and not own & saved else {}
    for side, names, known in (("checkpoint", asked, saved), ("model", asked.values(), own)):
        if unknown := sorted(set(names) - known):
            listed = ", ".join(map(repr, sorted(known))) or "none"
            raise Mismatch(f"the {side} has no adapter named {unknown[0]!r}. It has {listed}")
    return {target: source for source, target in asked.items()}


def _adapters_in(settings: Mapping[str, Any]) -> set[str]:
    return {found[1] for found in map(_IN_A_SETTING.fullmatch, settings) if found}


def saved_setting(key: str, sources: AdapterMapping) -> str:
    """Returns the key of the saved setting to compare with, or "" if the adapter is not loaded."""
    found = _IN_A_SETTING.fullmatch(key)
    if not (found and sources):
        return key
    return f"adapter.{sources[found[1]]}.{found[2]}" if found[1] in sources else ""


def adapter_in(name: str) -> str:
    """Returns the name of the adapter that a tensor belongs to."""
    found = _IN_A_TENSOR.search(f".{name}")
    return found[1] if found else re.sub(r"\.(weight|bias)$", "", name).rpartition(".")[2]


def under_saved_names(held: list[RawTensor], sources: AdapterMapping) -> list[RawTensor]:
    """Renames adapter tensors to their saved names, and drops adapters that are not loaded."""
    if not sources:
        return held
    renamed = [each for each in held if not each.is_adapter]
    for each in held:
        found = _IN_A_TENSOR.search(f".{each.name}")
        if each.is_adapter and found and found[1] in sources:
            before, after = found.string[1 : found.start(1)], found.string[found.end(1) :]
            renamed.append(each._replace(name=before + sources[found[1]] + after))
    return renamed
