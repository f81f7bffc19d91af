"""The checkpoint that vLLM was started from, which says what a version must hold."""

import os
from typing import Any

from weightsync import _native
from weightsync._errors import CheckpointError, Mismatch
from weightsync._tensors import NAMES, Info


class BaseWeights:
    def __init__(self, config: Any) -> None:
        self._start = _starting_point(config)
        self._is_dummy = config.load_config.load_format == "dummy"
        self._digests: list[str] | None = None
        self.manifest: list[Info] = self._start.manifest() if self._start else []
        """Empty if that checkpoint cannot be read."""

    def require(self, trainers: list[str], served: list[str] | None, is_known: bool) -> None:
        """An adapter lands only on the base that it was trained on."""
        remedy = "Start vLLM from that base, or publish it with adapter=False"
        if not is_known or self._start is None or (served is None and self._is_dummy):
            raise Mismatch(f"what vLLM holds cannot be compared with the adapter's base. {remedy}")
        if served is None:
            served = self._digests = self._digests or self._start.digests()
        for (names, *_), ours, theirs in zip(self.manifest, served, trainers, strict=False):
            if ours != theirs:
                raise Mismatch(
                    f"{names[0]} differs from the trainer's, so vLLM does not hold the adapter's "
                    f"own base: it may have been merged into. {remedy}"
                )


def _starting_point(config: Any) -> _native.StartingPoint | None:
    model = config.model_config
    try:
        return _native.StartingPoint(
            os.fsencode(_folder_of(model, config.load_config.download_dir)),
            NAMES[model.dtype],
            model.get_total_num_hidden_layers(),
            bool(getattr(model.hf_text_config, "tie_word_embeddings", False)),
            any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in model.architectures),
        )
    except (CheckpointError, OSError, ValueError):
        return None  # it is in another format, or in an object store


def _folder_of(model: Any, cache: str | None) -> str:
    if os.path.isdir(model.model):
        return str(model.model)
    from huggingface_hub import hf_hub_download

    options = {"revision": model.revision, "local_files_only": True}
    for name in ("model.safetensors", "model.safetensors.index.json"):
        try:
            return os.path.dirname(hf_hub_download(model.model, name, cache_dir=cache, **options))
        except FileNotFoundError:
            continue
    raise FileNotFoundError(model.model)
