"""The checkpoint that vLLM was started from, which defines the tensors that a version must have."""

import itertools
import os
from typing import Any

from weightsync._errors import CheckpointError, Mismatch
from weightsync._model.hf_layout.names import Naming
from weightsync._model.tensors import NAMES
from weightsync._native import StartingPoint, TensorInfo


class BaseWeights:
    def __init__(self, config: Any) -> None:
        self._start = _starting_point(config)
        self._is_dummy = config.load_config.load_format == "dummy"
        self._is_quantised = config.model_config.quantization is not None
        self._digests: list[str] | None = None
        stored = self._start.manifest() if self._start else []
        skipped = os.environ.get("WEIGHTSYNC_SKIP", "").strip()
        naming = Naming((), [skipped] if skipped else (), ())
        self._wanted = [not naming.skips(info.name) for info in stored]
        self.manifest: list[TensorInfo] = list(itertools.compress(stored, self._wanted))
        """Empty if that checkpoint cannot be read."""
        draft = self._start.draft() if self._start and _can_update_draft(config) else []
        self.draft = [info for info in draft if not naming.skips(info.name)]
        """The tensors of the draft model that a version may also have."""

    def require_plausible(self, version: list[TensorInfo]) -> None:
        """Refuses a quantisation mismatch, as vLLM would silently read plain values as FP8."""
        has_codes = any(info.dtype == "F8_E4M3" for info in version)
        if not self.manifest and has_codes != self._is_quantised:
            raise Mismatch(
                "only one of vLLM and the version is quantised, and vLLM's checkpoint cannot be "
                "read to see whether they fit. Start it from a folder of safetensors"
            )

    def require(self, trainers: list[str], served: list[str] | None, is_known: bool) -> None:
        """Refuses an adapter unless vLLM holds the base weights that it was trained on.

        `trainers` are the digests of the trainer's base. `served` are those of the last version
        that was loaded, or None if there has been none.
        """
        remedy = "Start vLLM from that base, or publish it with adapter=False"
        if not is_known or self._start is None or (served is None and self._is_dummy):
            raise Mismatch(f"what vLLM holds cannot be compared with the adapter's base. {remedy}")
        if served is None:
            self._digests = self._digests or self._start.digests()
            served = list(itertools.compress(self._digests, self._wanted))
        for info, ours, theirs in zip(self.manifest, served, trainers, strict=False):
            if ours != theirs:
                raise Mismatch(
                    f"{info.name} differs from the trainer's, so vLLM does not hold the adapter's "
                    f"own base: it may have been merged into. {remedy}"
                )


def has_draft_in_checkpoint(config: Any) -> bool:
    """Whether vLLM decodes with a draft model that is in the main checkpoint, as MTP layers are."""
    draft = getattr(config.speculative_config, "draft_model_config", None)
    if draft is None or draft is config.model_config:
        return False
    return bool(draft.model == config.model_config.model)


def _can_update_draft(config: Any) -> bool:
    """On a later pipeline stage, a draft has its own embeddings, which no slot would fill."""
    return (
        has_draft_in_checkpoint(config)
        and config.parallel_config.pipeline_parallel_size == 1
        and not getattr(config.speculative_config, "prefill_context_kv_only", False)
    )


def _starting_point(config: Any) -> StartingPoint | None:
    model = config.model_config
    try:
        return StartingPoint(
            os.fsencode(_folder_of(model, config.load_config.download_dir)),
            NAMES[model.dtype],
            model.get_total_num_hidden_layers(),
            bool(getattr(model.hf_text_config, "tie_word_embeddings", False)),
            any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in model.architectures),
        )
    except (CheckpointError, OSError, ValueError):
        return None  # the checkpoint is in another format, or in an object store


def _folder_of(model: Any, cache: str | None) -> str:
    if os.path.isdir(model.model):
        return str(model.model)
    from huggingface_hub import hf_hub_download

    options = {"revision": model.revision, "local_files_only": True}
    for name in ("model.safetensors", "model.safetensors.index.json"):
        try:
            file: str = hf_hub_download(model.model, name, cache_dir=cache, **options)
            return os.path.dirname(file)
        except FileNotFoundError:
            continue
    raise FileNotFoundError(model.model)
