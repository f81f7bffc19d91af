"""Where checkpoints go, and the files that lie beside their weights."""

import collections
import copy
import dataclasses
import math
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from weightsync._errors import Error
from weightsync._tensors import CASTABLE, DTYPES, Info, cast_target
from weightsync._wrappers import derives, own_class


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """Each checkpoint is a Hugging Face folder, `folder/step-N`."""

    folder: str | os.PathLike[str]
    _: dataclasses.KW_ONLY
    tokenizer: Any = None
    """Saved with each checkpoint."""
    dtype: torch.dtype | None = None
    """By default, the dtypes that the engines get."""

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike) or not os.fspath(self.folder):
            raise Error(f"checkpoints need a folder, not {self.folder!r}")
        if "\0" in os.fspath(self.folder):
            raise Error("the name of the checkpoint folder holds a null character")
        if self.tokenizer is not None and not hasattr(self.tokenizer, "save_pretrained"):
            raise Error(f"tokenizer must have save_pretrained, unlike {self.tokenizer!r}")
        cast_target(self.dtype)


def resolve(checkpoints: Checkpoints) -> Path:
    """The absolute folder. It warns now of a save that would fail hours into a run."""
    folder = Path(checkpoints.folder).expanduser().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        message = f"saving to {folder} will fail: {nearest} is not a folder that can be written"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return folder


class Sidecars:
    """Makes the config and tokenizer files for what is about to be saved."""

    def __init__(self, tokenizer: Any) -> None:
        self.model: Any = None
        self._tokenizer = tokenizer
        self._tokenizer_state: object = None
        self._tokenizer_files: dict[str, bytes] = {}

    def __call__(self, manifest: list[Info]) -> tuple[dict[str, bytes], list[str]]:
        """The files, and the names that from_pretrained restores by tying."""
        files = dict(self._files_of_tokenizer())
        if not derives(type(self.model), "transformers.modeling_utils", "PreTrainedModel"):
            return files, []
        config = copy.deepcopy(self.model.config)
        config.architectures = [own_class(type(self.model)).__name__]
        _set_dtype(config, manifest)
        tied = _declared_ties(self.model)
        if any(names[0] in tied for names, *_ in manifest if len(names) == 1):
            # The loader would put the embeddings in place of a head that has moved away from them.
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            tied = []
        files |= _saved_files(config)
        if self.model.can_generate() and self.model.generation_config is not None:
            files["generation_config.json"] = self.model.generation_config.to_json_string().encode()
        return files, tied

    def _files_of_tokenizer(self) -> dict[str, bytes]:
        # Saving one takes longer than capturing a small model, so it is redone only on a change.
        tokenizer = self._tokenizer
        if tokenizer is not None:
            state = (repr(tokenizer), repr(getattr(tokenizer, "chat_template", None)))
            if state != self._tokenizer_state:
                self._tokenizer_files, self._tokenizer_state = _saved_files(tokenizer), state
        return self._tokenizer_files


def _saved_files(saver: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        saver.save_pretrained(folder)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def _declared_ties(model: Any) -> list[str]:
    if hasattr(model, "all_tied_weights_keys"):
        return list(model.all_tied_weights_keys)
    ties = getattr(model.config, "tie_word_embeddings", False)
    return list(model._tied_weights_keys or ()) if ties else []


def _set_dtype(config: Any, manifest: list[Info]) -> None:
    counts: collections.Counter[str] = collections.Counter()
    for _, shape, dtype, _ in manifest:
        if dtype in CASTABLE:
            counts[dtype] += math.prod(shape)
    if counts:
        field = "torch_dtype" if "torch_dtype" in vars(config) else "dtype"
        for part in (config, *(getattr(config, key) for key in config.sub_configs)):
            if part is not None:
                setattr(part, field, DTYPES[counts.most_common(1)[0][0]])
