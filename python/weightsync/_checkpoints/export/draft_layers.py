"""Draft layers for multi-token prediction (MTP), which transformers does not build.

A model's folder stores them, and engines load them for speculative decoding. An export copies them
from that folder. If it cannot, it sets their number to 0 in its config.
"""

import contextlib
import json
import os
import re
import weakref
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from weightsync._checkpoints.state.stored import MappedTensors
from weightsync._errors import Error
from weightsync._model.tensors import NAMES, UNKNOWN
from weightsync._native import CopiedTensors, TensorInfo, map_folder

# The settings in which configs give the number of draft layers.
COUNTS = (
    "num_nextn_predict_layers",
    "num_mtp_layers",
    "num_mtp_modules",
    "mtp_num_hidden_layers",
    "mtp_num_layers",
)
_NAMED = re.compile(r"(^|\.)mtp[^.]*\.")
_NUMBERED = re.compile(r"((?:.*\.)?layers\.)(\d+)\.")

# Each model's draft layers. Their files stay mapped, because the source folder may be a checkpoint
# that the run later prunes.
_FOUND: weakref.WeakKeyDictionary[Any, Mapping[str, torch.Tensor]] = weakref.WeakKeyDictionary()


def to_copy(tensors: Mapping[str, torch.Tensor]) -> CopiedTensors:
    infos = [TensorInfo([name], t.shape, NAMES[t.dtype], UNKNOWN) for name, t in tensors.items()]
    return CopiedTensors(infos, [each.data_ptr() for each in tensors.values()], tensors)


def carry_over(model: Any, config: Any, stored: Collection[str]) -> CopiedTensors:
    """Returns the draft layers to copy into an export whose tensors have the names `stored`.

    If the model should have draft layers and none can be found, removes them from `config`.
    """
    declares = "mtp" in str(getattr(model, "_keys_to_ignore_on_load_unexpected", ""))
    if not (declares or _count_in(config)) or names_among(stored, model):
        return to_copy({})
    if model not in _FOUND:
        _FOUND[model] = _read_source(model)
    tensors = _FOUND[model] if _fit_the_vocabulary(_FOUND[model], config) else {}
    for part in () if tensors else (config, config.get_text_config()):
        for key in COUNTS:
            if getattr(part, key, None):
                setattr(part, key, 0)
    return to_copy(tensors)


def provide(model: Any, tensors: Mapping[str, torch.Tensor]) -> None:
    """Registers contiguous tensors as the model's draft layers, so that its folder is not read."""
    _FOUND[model] = tensors


def names_among(names: Collection[str], model: Any) -> list[str]:
    """Returns those of `names` that belong to draft layers.

    Draft layers have `mtp` in their names, or are numbered on from the model's last layer.
    """
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
    numbers = range(depth, depth + _count_in(model.config))
    layers = {(found[1], int(found[2])) for found in map(_NUMBERED.match, names) if found}

    def is_numbered(name: str) -> bool:
        found = _NUMBERED.match(name)
        # A vision tower may have more layers than the text model.
        is_text = found and (found[1], numbers.stop) not in layers and "vis" not in found[1]
        return bool(found and is_text and int(found[2]) in numbers)

    return [name for name in names if _NAMED.search(name) or is_numbered(name)]


def _count_in(config: Any) -> int:
    parts = config, config.get_text_config()
    counts = (getattr(part, key, None) for part in parts for key in COUNTS)
    return max((count for count in counts if isinstance(count, int)), default=0)


def _fit_the_vocabulary(tensors: Mapping[str, torch.Tensor], config: Any) -> bool:
    """Whether the draft layers' own embeddings and head, if any, have the vocabulary's size."""
    size = getattr(config.get_text_config(), "vocab_size", None)
    own = (name for name in tensors if name.endswith(("embed_tokens.weight", "head.weight")))
    return all(len(tensors[name]) == size for name in own)


def _read_source(model: Any) -> dict[str, torch.Tensor]:
    """Maps the draft layers in the model's folder or the Hub's local cache. Empty if none fit."""
    from transformers.utils import cached_file

    source, revision = model.config.name_or_path, getattr(model.config, "_commit_hash", None)
    with contextlib.suppress(Error, OSError, ValueError):
        path = source and cached_file(
            source, "config.json", revision=revision, local_files_only=True
        )
        if not path or not _describes(json.loads(Path(path).read_bytes()), model.config):
            return {}
        mapped = MappedTensors(map_folder(os.fsencode(Path(path).parent)))
        return {name: mapped[name] for name in names_among(mapped.infos, model)}
    return {}


def _describes(settings: Any, config: Any) -> bool:
    """Whether the source folder's `settings` still describe the model with this `config`.

    The model may have been loaded with fewer layers, or dequantised.
    """
    if not isinstance(settings, dict) or settings.get("quantization_config"):
        return False
    theirs, ours = settings.get("text_config") or settings, config.get_text_config()
    sizes = (key for key in ("num_hidden_layers", "hidden_size") if key in theirs)
    return all(theirs[key] == getattr(ours, key, None) for key in sizes)
