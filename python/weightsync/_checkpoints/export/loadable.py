"""Refuses to export a transformers model if from_pretrained would lose a part of it."""

import contextlib
from typing import Any

from weightsync._errors import CheckpointError
from weightsync._model.describe import Description
from weightsync._model.module_kinds import is_pretrained, own_class
from weightsync._model.module_state import EXTRA_STATE
from weightsync._model.on_meta import built_from
from weightsync._model.state_dict_hooks import is_user_code


def require_loadable(described: Description) -> None:
    model, prefix = described.names.model, described.names.prefix
    if not is_pretrained(model) or not described.walk.merges:
        return
    for name in described.state.tensors:
        if name.startswith(prefix) and not name.endswith(EXTRA_STATE):
            raise CheckpointError(
                f"from_pretrained would not load {name}, as it restores only extra state that is "
                "one tensor. Return a tensor from get_extra_state"
            )
    held = _held_by_users_layers(described)
    built: dict[str, Any] = {}
    with contextlib.suppress(Exception):  # its constructor may take more than a config
        built = dict(
            built_from(model.config, own_class(type(model))).named_modules() if held else ()
        )
    for name, layer in held.items():
        path, _, leaf = name.removeprefix(prefix).rpartition(".")
        rebuilt, own = built.get(path), own_class(type(layer))
        if rebuilt is not None and type(rebuilt) is not own and not hasattr(rebuilt, leaf):
            raise CheckpointError(
                f"from_pretrained would build a {type(rebuilt).__name__} in place of the "
                f"{own.__name__} that holds {name}, and so compute something else. Describe the "
                "layer with a Wrapper, or pass model.state_dict in place of the model"
            )


def _held_by_users_layers(described: Description) -> dict[str, Any]:
    """Finds tensors other than a weight or bias in layers whose forward pass the user wrote.

    Returns each such tensor's layer, keyed by the tensor's name.
    """
    walk, found = described.walk, {}
    for name in (*(entry[0] for entry in walk.entries), *described.state.others):
        leaf = name.rpartition(".")[2]
        layer = walk.modules.get(name.removesuffix(leaf))
        if leaf in ("weight", "bias") or layer is None or name in described.names.skipped:
            continue
        # A layer with a state-dict hook saves itself as a plain layer.
        if is_user_code(type(layer).forward) and not layer._state_dict_hooks:
            found[name] = layer
    return found
