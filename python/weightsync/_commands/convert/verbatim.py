"""Converts a Hugging Face folder that has its own config: each tensor keeps its name and shape."""

import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Any

import torch

from weightsync import _native
from weightsync._checkpoints.export import draft_layers
from weightsync._checkpoints.export.sidecars import DIFFUSERS_STEM
from weightsync._checkpoints.pickled import selection
from weightsync._checkpoints.pickled.archives import LazyTensor
from weightsync._checkpoints.resume.matching import NameMatcher
from weightsync._commands.convert import assembly
from weightsync._errors import CheckpointError
from weightsync._model.precision import kept_by_diffusers, kept_in_fp32
from weightsync._model.tensors import CASTABLE, NAMES
from weightsync._model.walk import Walk


class HfFolder:
    def __init__(self, folder: Path, tensors: dict[str, LazyTensor], dtype: str | None) -> None:
        self._folder, self._dtype = folder, dtype
        self._settings = assembly.settings_in(folder / "config.json")
        # Drop the extra names of tied tensors, which only weightsync.json lists.
        self.tensors = {
            name: each
            for name, each in tensors.items()
            if each.identity == name or each.identity not in tensors
        }
        self._shapes = {name: each.shape for name, each in self.tensors.items()}
        self.model = self._empty_model()
        self.stem = DIFFUSERS_STEM if any(folder.glob(f"{DIFFUSERS_STEM}*")) else "model"
        extra = folder / "extra.safetensors"
        is_ours = extra.exists() and (folder / "weightsync.json").exists()
        found = _native.map_file(os.fsencode(extra)) if is_ours else []
        self.extra = frozenset(info.name for info, *_ in found)

    def _empty_model(self) -> Any:
        """Builds the model on the meta device, or returns None. Only a cast requires the model."""
        if "model_type" not in self._settings:
            return None
        if self._dtype is None and not importlib.util.find_spec("transformers"):
            return None
        try:
            return assembly.empty_model(self._folder)
        except CheckpointError:
            if self._dtype is not None:
                raise
            return None

    def is_under_a_key(self) -> bool:
        """Whether the names have an outer module's prefix, so from_pretrained would miss them."""
        if self.model is None:
            return False
        walk = Walk(self.model)
        matching = NameMatcher(walk, self._shapes)
        if any(matching.source_of(name) for name, *_ in walk.entries):
            return False
        return bool(selection.key_for(assembly.known_names(self.model), self.tensors))

    def dtypes(self) -> dict[str, torch.dtype] | None:
        """Returns each tensor's dtype under from_pretrained(dtype=...).

        Returns None if no dtype was given, or if the model is unknown.
        """
        if self._dtype is None or (in_fp32 := self._kept_in_fp32()) is None:
            return None
        dtype = getattr(torch, self._dtype)
        castable = (name for name, each in self.tensors.items() if NAMES[each.dtype] in CASTABLE)
        return {name: torch.float32 if name in in_fp32 else dtype for name in castable}

    def _kept_in_fp32(self) -> set[str] | None:
        if self.model is None:
            return self._kept_by_diffusers() if "_diffusers_version" in self._settings else None
        walk, kind = Walk(self.model), NAMES[getattr(torch, str(self._dtype))]
        matching = NameMatcher(walk, self._shapes)
        kept: set[str] = set()
        for name in kept_in_fp32(self.model, (entry[0] for entry in walk.entries)).get(kind, ()):
            source = matching.source_of(name)
            kept.update([source] if isinstance(source, str) else (m.name for m in source or ()))
        # Draft layers have the same modules as other layers, so the same tensors stay in fp32.
        endings = tuple({re.split(r"\.layers\.\d+(?=\.)", name)[-1] for name in kept})
        draft = draft_layers.names_among(self.tensors, self.model)
        return kept | {name for name in draft if name.endswith(endings)}

    def _kept_by_diffusers(self) -> set[str]:
        if not importlib.util.find_spec("diffusers"):
            raise CheckpointError("diffusers must be installed to tell which tensors stay in fp32")
        cls = getattr(
            importlib.import_module("diffusers"), self._settings.get("_class_name", ""), None
        )
        return set(kept_by_diffusers(cls, self.tensors))

    def config_text(self) -> bytes:
        """Returns config.json, unchanged unless the dtype changes or draft layers are missing."""
        changes: dict[str, Any] = {}
        if self._dtype is not None:
            changes |= {"dtype": self._dtype, "torch_dtype": self._dtype}
        if self.model is not None and not draft_layers.names_among(self.tensors, self.model):
            changes |= dict.fromkeys(draft_layers.COUNTS, 0)
        settings = _changed(self._settings, changes)
        if self.model is not None and self._dtype and "torch_dtype" not in settings:
            settings["dtype"] = self._dtype
        text = (self._folder / "config.json").read_bytes()
        if settings == self._settings and text.lstrip().startswith(b"{") and b"\0" not in text:
            return text
        return f"{json.dumps(settings, indent=2)}\n".encode()


def _changed(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Applies `changes`, also in nested configs. A setting that is absent or null stays so."""
    return {
        key: _changed(value, changes)
        if isinstance(value, dict)
        else value and changes.get(key, value)
        for key, value in settings.items()
    }
