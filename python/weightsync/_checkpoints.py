"""Where checkpoints go."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any

from weightsync._errors import Error
from weightsync._fp8 import DType, encoding_of


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """Each checkpoint is a Hugging Face folder, `folder/step-N`."""

    folder: str | os.PathLike[str]
    _: dataclasses.KW_ONLY
    tokenizer: Any = None
    """Saved with each checkpoint."""
    dtype: DType = None
    """By default, the dtypes that the engines get."""

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike) or not os.fspath(self.folder):
            raise Error(f"checkpoints need a folder, not {self.folder!r}")
        if "\0" in os.fspath(self.folder):
            raise Error("the name of the checkpoint folder holds a null character")
        if self.tokenizer is not None and not hasattr(self.tokenizer, "save_pretrained"):
            raise Error(f"tokenizer must have save_pretrained, unlike {self.tokenizer!r}")
        encoding_of(self.dtype)


def resolve(checkpoints: Checkpoints) -> Path:
    """The absolute folder. It warns now of a save that would fail hours into a run."""
    folder = Path(checkpoints.folder).expanduser().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        message = f"saving to {folder} will fail: {nearest} is not a folder that can be written"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return folder
