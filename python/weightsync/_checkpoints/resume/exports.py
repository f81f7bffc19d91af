"""Requests a model's weights from a checkpoint's export, whose names and layouts may differ."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch

from weightsync import _native
from weightsync._checkpoints.export.adapter_files import PeftNames
from weightsync._checkpoints.export.whole_model import is_loadable
from weightsync._checkpoints.resume.matching import NameMatcher
from weightsync._checkpoints.resume.weights import Complain, WeightLoader
from weightsync._checkpoints.state import places
from weightsync._checkpoints.state.holdings import Holdings, RawTensor, shard_of
from weightsync._checkpoints.state.stored import CheckpointReader, LoadedShards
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
    """Copies the part of `whole` that the stored tensor holds, as `move` describes it."""
    _, offsets, extents, origin, strides = move.part
    box = tuple(slice(at, at + extent) for at, extent in zip(offsets, extents, strict=True))
    whole[box] = stored.as_strided(extents, strides, stored.storage_offset() + origin)


def adapter_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the scaling settings of an adapter_config.json, keyed as in Entries.settings."""
    keys = (key for key in ("r", "lora_alpha", "use_rslora") if key in config)
    return {f"adapter.default.{key}": config[key] for key in keys}


def _config_differences(model: Any, config: dict[str, Any]) -> list[str]:
    """Lists the differences from an export's config that would change what `model` computes."""
    if not config or config_of(model) is None:
        return []
    # vocab_size is stale if the embeddings were replaced. Their shapes are compared instead.
    saved = _native.Config(json.dumps(config | {"_ignored": ["vocab_size"]}))
    return _native.config_differences(native_config(config_of(model)), saved)


def request_trainable(holdings: Holdings, stored: CheckpointReader, loader: WeightLoader) -> None:
    saved = [each for each in holdings.held if each.peft_name in stored.catalog]
    loader.request_all(saved, lambda each: each.peft_name)
    loader.used |= {each.peft_name for each in saved}


def request_adapter(
    model: Any,
    adapter: str | None,
    holdings: Holdings,
    stored: CheckpointReader,
    loader: WeightLoader,
) -> None:
    """Requests an exported adapter's tensors for `adapter`, or else for the active adapter."""
    if not any(each.is_adapter for each in holdings.held):
        raise Mismatch("the checkpoint holds an adapter, and the model has none. Add one with PEFT")
    description = Description(model, adapter, Naming((), (), ()), merges=False)
    manifest = description().manifest()
    renamed = description.names.renamed
    for info in manifest:
        info.names = [renamed.get(name, name) for name in info.names]
    names = PeftNames(description, (), {}).stored(manifest, renamed, allows_extra=True)[0]
    by_identity = {each.shard.identity: each for each in holdings.held}
    for name, value, role, _ in description.walk.entries:
        held = by_identity.get(shard_of(value, name).identity)
        name = names.get(renamed.get(name, name), name)
        if held and (role == ADAPTER or name in stored.catalog):
            loader.request(held, name)


def request_model(
    model: Any,
    config: dict[str, Any],
    holdings: Holdings,
    stored: CheckpointReader,
    loader: WeightLoader,
    complain: Complain,
) -> None:
    """Requests a whole model's tensors, as from_pretrained matches them.

    `config` is the export's config.json.
    """
    walk = Walk(model)
    state_dict_hooks.rewrite(walk, computes=False)  # an export holds the hooks' output
    _request_extra_state(walk, stored, loader)
    matching = NameMatcher(walk, {name: known.shape for name, known in stored.catalog.items()})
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
            loader.request(held, source or names[0])
        elif held.shard.local.is_meta:
            complain(f"{names[0]} is on the meta device, and the checkpoint has it in parts")
        else:
            _request_parts(held, source, stored)
    # If a config shows that it is the same model, from_pretrained ignores unused tensors.
    skips = is_loadable(matching.model) and config and not config.get("quantization_config")
    loader.used |= stored.catalog.keys() if skips else matching.used


def _request_extra_state(walk: Walk, stored: CheckpointReader, loader: WeightLoader) -> None:
    def on_loaded(name: str, shards: LoadedShards) -> None:
        set_extra_state(walk.irregular, {name: shards[0][1].to(own[name].device)})

    own = ModuleState(walk.irregular, lambda _: False).tensors
    for name in sorted(own.keys() & stored.catalog.keys()):
        loader.used.add(name)
        whole = places.whole(stored.catalog[name].shape)
        stored.request_shards(name, whole, functools.partial(on_loaded, name))


def _request_parts(held: RawTensor, moves: Sequence[Move], stored: CheckpointReader) -> None:
    """Requests a tensor that is stored in parts, and fills the shard once all have arrived."""
    whole: list[torch.Tensor] = []
    left = list(moves)

    def on_loaded(move: Move, shards: LoadedShards) -> None:
        whole[:] = whole or [shards[0][1].new_empty(held.shard.shape)]
        place_part(whole[0], move, shards[0][1])
        left.pop()
        if not left:
            shard = places.whole(held.shard.shape), whole.pop()
            places.fill(held.shard.local, places.place_of(held.shard), [shard])

    for move in moves if held.shard.local.numel() else ():
        stored.request_shards(
            move.name, places.whole(move.shape), functools.partial(on_loaded, move)
        )
