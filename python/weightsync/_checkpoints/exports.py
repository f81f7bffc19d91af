"""Asks for a model's weights from a checkpoint's export, which has other names and layouts."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from weightsync._checkpoints import adapter_files, places
from weightsync._checkpoints.holdings import Held, Holdings, shard_of
from weightsync._checkpoints.stored import Pieces, Stored
from weightsync._checkpoints.weights import Complain, Loader
from weightsync._conversions import Move
from weightsync._describe import Description
from weightsync._errors import Mismatch
from weightsync._names import Naming
from weightsync._quantised import Quantised
from weightsync._tensors import ADAPTER
from weightsync._walk import Walk


def place_part(whole: torch.Tensor, move: Move, stored: torch.Tensor) -> None:
    """Copies into a tensor in memory the part of it that a stored one has."""
    _, offsets, extents, origin, strides = move.part
    box = tuple(slice(at, at + extent) for at, extent in zip(offsets, extents, strict=True))
    whole[box] = stored.as_strided(extents, strides, stored.storage_offset() + origin)


def settings_of_export(stored: Stored) -> dict[str, Any]:
    """Collective. By the keys of Entries.settings, without what the export makes true anew."""
    settings: dict[str, Any] = {}

    def add(config: dict[str, Any], prefix: str) -> None:
        for key, value in config.items():
            if key not in ("tie_word_embeddings", "vocab_size"):
                settings[prefix + key] = value
            if isinstance(value, dict):
                add(value, f"{prefix}{key}.")

    add(stored.sidecar("config.json"), "config.")
    adapter = stored.sidecar("adapter_config.json")
    return settings | {
        f"active_adapter.{key}": adapter[key]
        for key in ("r", "lora_alpha", "use_rslora")
        if key in adapter
    }


def want_export(
    model: Any, holdings: Holdings, kind: str, stored: Stored, loader: Loader, complain: Complain
) -> None:
    if kind == "trainable":
        saved = [each for each in holdings.held if each.peft_name in stored.catalog]
        loader.want_all(saved, lambda each: each.peft_name)
        loader.used |= {each.peft_name for each in saved}
    elif kind == "adapter":
        _want_adapter(model, holdings, stored, loader)
    else:
        _want_model(model, holdings, stored, loader, complain)


def _want_adapter(model: Any, holdings: Holdings, stored: Stored, loader: Loader) -> None:
    if not any(each.is_adapter for each in holdings.held):
        raise Mismatch("the checkpoint holds an adapter, and the model has none. Add one with PEFT")
    description = Description(model, None, Naming((), (), ()), merges=False)
    manifest = [holding[:4] for holding, *_ in description()[0]]
    renamed = description.names.renamed
    manifest = [([renamed.get(name, name) for name in info[0]], *info[1:]) for info in manifest]
    names = adapter_files.stored_names(manifest, renamed, description)
    by_identity = {each.shard.identity: each for each in holdings.held}
    for name, value, role, _ in description.walk.entries:
        held = by_identity.get(shard_of(value, name).identity)
        name = names.get(renamed.get(name, name), name)
        if held and (role == ADAPTER or name in stored.catalog):
            loader.want(held, name)


def _want_model(
    model: Any, holdings: Holdings, stored: Stored, loader: Loader, complain: Complain
) -> None:
    walk = Walk(model)
    names = Naming((), (), ()).anew(walk)
    by_identity = {each.shard.identity: each for each in holdings.held}
    for name, value, *_ in walk.entries:
        if isinstance(value, Quantised):
            raise Mismatch(f"{name} is quantised. Load the export with from_pretrained")
        held = by_identity[shard_of(value, name).identity]
        if name not in names.moves:
            loader.want(held, names.stored_names(name)[0])
            continue
        moves = names.moves[name]
        loader.used |= {move.name for move in moves}
        unfit = [m for m in moves if getattr(stored.catalog.get(m.name), "shape", 0) != m.shape]
        if unfit or held.shard.local.is_meta:
            complain(f"{name} cannot be filled from {(unfit or moves)[0].name}")
        else:
            _want_parts(held, moves, stored)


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
