"""Asks for a model's weights from a checkpoint's export, which has other names and layouts."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch

from weightsync import _native
from weightsync._checkpoints.export.adapter_files import PeftNames
from weightsync._checkpoints.export.whole_model import is_loadable
from weightsync._checkpoints.resume.matching import Matching
from weightsync._checkpoints.resume.weights import Complain, Loader
from weightsync._checkpoints.state import places
from weightsync._checkpoints.state.holdings import Held, Holdings, shard_of
from weightsync._checkpoints.state.stored import Pieces, Stored
from weightsync._errors import Mismatch
from weightsync._model import state_dict_hooks
from weightsync._model.bitsandbytes import Quantised
from weightsync._model.configs import config_of, native_config
from weightsync._model.describe import Description
from weightsync._model.hf_layout.conversions import Move
from weightsync._model.hf_layout.load_rules import embeddings_of
from weightsync._model.hf_layout.names import Naming
from weightsync._model.module_state import ModuleState, set_extra_state
from weightsync._model.tensors import ADAPTER
from weightsync._model.walk import Walk


def place_part(whole: torch.Tensor, move: Move, stored: torch.Tensor) -> None:
    """Copies into a tensor in memory the part of it that a stored one has."""
    _, offsets, extents, origin, strides = move.part
    box = tuple(slice(at, at + extent) for at, extent in zip(offsets, extents, strict=True))
    whole[box] = stored.as_strided(extents, strides, stored.storage_offset() + origin)


def adapter_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Those of an adapter_config.json that scale the adapter, by the keys of Entries.settings."""
    keys = (key for key in ("r", "lora_alpha", "use_rslora") if key in config)
    return {f"adapter.default.{key}": config[key] for key in keys}


def _config_differences(model: Any, config: dict[str, Any]) -> list[str]:
    """The settings of an export's config by which `model` would compute something else."""
    if not config or config_of(model) is None:
        return []
    # Embeddings that were replaced leave the config as it was, and their shapes are compared.
    saved = _native.Config(json.dumps(config | {"_ignored": ["vocab_size"]}))
    return _native.config_differences(native_config(config_of(model)), saved)


def want_trainable(holdings: Holdings, stored: Stored, loader: Loader) -> None:
    saved = [each for each in holdings.held if each.peft_name in stored.catalog]
    loader.want_all(saved, lambda each: each.peft_name)
    loader.used |= {each.peft_name for each in saved}


def want_adapter(
    model: Any, adapter: str | None, holdings: Holdings, stored: Stored, loader: Loader
) -> None:
    """Loads into `adapter`, or else into the active one."""
    if not any(each.is_adapter for each in holdings.held):
        raise Mismatch("the checkpoint holds an adapter, and the model has none. Add one with PEFT")
    description = Description(model, adapter, Naming((), (), ()), merges=False)
    manifest = [holding[:4] for holding, *_ in description()[0]]
    renamed = description.names.renamed
    manifest = [([renamed.get(name, name) for name in info[0]], *info[1:]) for info in manifest]
    names = PeftNames(description, (), {}).stored(manifest, renamed, allows_extra=True)[0]
    by_identity = {each.shard.identity: each for each in holdings.held}
    for name, value, role, _ in description.walk.entries:
        held = by_identity.get(shard_of(value, name).identity)
        name = names.get(renamed.get(name, name), name)
        if held and (role == ADAPTER or name in stored.catalog):
            loader.want(held, name)


def want_model(
    model: Any,
    config: dict[str, Any],
    holdings: Holdings,
    stored: Stored,
    loader: Loader,
    complain: Complain,
) -> None:
    """`config` is the export's."""
    walk = Walk(model)
    state_dict_hooks.rewrite(walk, computes=False)  # an export has what such a hook gives
    _want_extra_state(walk, stored, loader)
    matching = Matching(walk, {name: known.shape for name, known in stored.catalog.items()})
    for difference in _config_differences(matching.model, config):
        complain(difference)
    sources = {name: matching.source_of(name) for name, *_ in walk.entries}
    embeddings = [matching.prefix + name for name in embeddings_of(matching.model)]
    is_tied = config.get("text_config", {}).get("tie_word_embeddings")
    is_tied = config.get("tie_word_embeddings", is_tied)
    for name, other in zip(embeddings, embeddings[::-1], strict=True) if is_tied else ():
        sources[name] = sources.get(name) or sources.get(other)
    tied: dict[object, list[str]] = {}
    for name, value, *_ in walk.entries:
        if isinstance(value, Quantised):
            raise Mismatch(f"{name} is quantised. Load the export with from_pretrained")
        tied.setdefault(shard_of(value, name).identity, []).append(name)
    by_identity = {each.shard.identity: each for each in holdings.held}
    for identity, names in tied.items():
        held, source = by_identity[identity], next(filter(None, map(sources.get, names)), None)
        if is_tied is False and embeddings and all(n in names and sources[n] for n in embeddings):
            complain(f"the model ties {' to '.join(embeddings)}, and the checkpoint does not")
        if not isinstance(source, list):
            loader.want(held, source or names[0])
        elif held.shard.local.is_meta:
            complain(f"{names[0]} is on the meta device, and the checkpoint has it in parts")
        else:
            _want_parts(held, source, stored)
    # With a config to show that it is the same model, from_pretrained skips the other tensors.
    skips = is_loadable(matching.model) and config and not config.get("quantization_config")
    loader.used |= stored.catalog.keys() if skips else matching.used


def _want_extra_state(walk: Walk, stored: Stored, loader: Loader) -> None:
    def take(name: str, pieces: Pieces) -> None:
        set_extra_state(walk.irregular, {name: pieces[0][1].to(own[name].device)})

    own = ModuleState(walk.irregular, lambda _: False).tensors
    for name in sorted(own.keys() & stored.catalog.keys()):
        loader.used.add(name)
        whole = places.whole(stored.catalog[name].shape)
        stored.want_pieces(name, whole, functools.partial(take, name))


def _want_parts(held: Held, moves: Sequence[Move], stored: Stored) -> None:
    whole: list[torch.Tensor] = []
    left = list(moves)

    def take(move: Move, pieces: Pieces) -> None:
        whole[:] = whole or [pieces[0][1].new_empty(held.shard.shape)]
        place_part(whole[0], move, pieces[0][1])
        left.pop()
        if not left:
            piece = places.whole(held.shard.shape), whole.pop()
            places.fill(held.shard.local, places.place_of(held.shard), [piece])

    for move in moves if held.shard.local.numel() else ():
        stored.want_pieces(move.name, places.whole(move.shape), functools.partial(take, move))
