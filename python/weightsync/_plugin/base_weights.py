"""The checkpoint that an engine was started from, which defines the tensors of every version."""

import functools
import os
from typing import NamedTuple

import torch

from weightsync._errors import CheckpointError
from weightsync._model.hf_layout.names import Naming
from weightsync._model.tensors import NAMES
from weightsync._native import StartingPoint, TensorInfo


class ModelSettings(NamedTuple):
    """What the engine's own configuration says about its model."""

    model: str  # a folder, or a name on the Hugging Face Hub
    revision: str | None
    cache: str | None
    dtype: torch.dtype
    layers: int
    ties_head: bool
    architectures: list[str]
    is_dummy: bool  # the engine has started with random weights
    can_update_draft: bool


class BaseWeights:
    def __init__(self, settings: ModelSettings) -> None:
        self._start, self._is_dummy = _starting_point(settings), settings.is_dummy
        skipped = os.environ.get("WEIGHTSYNC_SKIP", "").strip()
        naming = Naming((), [skipped] if skipped else (), ())
        stored = self._start.manifest() if self._start else []
        self.manifest: list[TensorInfo] = [each for each in stored if not naming.skips(each.name)]
        """Empty if that checkpoint cannot be read."""
        draft = self._start.draft() if self._start and settings.can_update_draft else []
        self.draft = [info for info in draft if not naming.skips(info.name)]
        """The tensors of the draft model that a version may also have."""

    @functools.cached_property
    def digests(self) -> dict[str, str] | None:
        """Those of the weights that the engine has started with, or None if they are unknown."""
        if self._start is None or self._is_dummy:
            return None
        names = (info.name for info in self._start.manifest())
        return dict(zip(names, self._start.digests(), strict=True))


def _starting_point(settings: ModelSettings) -> StartingPoint | None:
    try:
        return StartingPoint(
            os.fsencode(folder_of(settings)),
            NAMES[settings.dtype],
            settings.layers,
            settings.ties_head,
            any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in settings.architectures),
        )
    except (CheckpointError, OSError, ValueError):
        return None  # the checkpoint is in another format, or in an object store


def folder_of(settings: ModelSettings) -> str:
    if os.path.isdir(settings.model):
        return settings.model
    from huggingface_hub import hf_hub_download

    options = {"revision": settings.revision, "cache_dir": settings.cache, "local_files_only": True}
    for name in ("model.safetensors", "model.safetensors.index.json"):
        try:
            file: str = hf_hub_download(settings.model, name, **options)
            return os.path.dirname(file)
        except FileNotFoundError:
            continue
    raise FileNotFoundError(settings.model)
