"""The Checkpoints options, and their validation."""

import dataclasses
import inspect
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from weightsync._checkpoints.name_template import check_fields, check_template
from weightsync._errors import Error, require_utf8
from weightsync._model.fp8 import DType, encoding_of
from weightsync._remote.locations import refuse_broken_url

Folder = str | os.PathLike[str]

_COUNTS = ("every", "every_epochs", "state_every", "keep_last", "keep_every", "keep_best")
_FLAGS = ("first", "final", "higher_is_better", "overwrite", "latest", "public")
_EXPORTS = ("auto", "model", "adapter", "trainable", "none")


@dataclasses.dataclass(frozen=True)
class Checkpoints:
    """A run's folder, with what is saved there, when, and for how long.

    docs/checkpoints.md describes the options.
    """

    folder: Folder
    _: dataclasses.KW_ONLY
    export: Literal["auto", "model", "adapter", "trainable", "none"] = "auto"
    tokenizer: Any = None
    processor: Any = None
    dtype: DType = None
    shard_size: int | str = "5GB"
    checksums: str | Sequence[str] = ()
    on_export: Callable[[Path], object] | None = None

    every: int | None = None
    every_epochs: int | None = None
    every_minutes: float | None = None
    first: bool = False
    final: bool = False
    state_every: int | None = None

    keep_last: int | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    metric: str | None = None
    higher_is_better: bool = False

    name: str = "step-{step}"
    latest: bool = True
    overwrite: bool = False
    share: bool | Folder | None = None
    upload: Folder | Sequence[Folder] = ()
    commit_message: str = "Step {step}"
    public: bool = False
    mlflow: str | None = None
    register: Literal["all", "final"] = "all"

    def __post_init__(self) -> None:
        local_folder(self.folder)
        if not isinstance(self.share, bool | None):
            local_folder(self.share)
        self._require("export", self.export in _EXPORTS, f"one of {', '.join(_EXPORTS)}")
        for name in ("tokenizer", "processor"):
            saver = getattr(self, name)
            if saver is not None and not hasattr(saver, "save_pretrained"):
                raise Error(f"{name} must have save_pretrained, unlike {saver!r}")
        encoding_of(self.dtype)
        bytes_in(self.shard_size)
        kinds = listed(self.checksums)
        self._require("checksums", all(k in ("sha256", "md5") for k in kinds), "sha256 or md5")
        self._require("on_export", self.on_export is None or callable(self.on_export), "a function")
        for name in _COUNTS:
            count = getattr(self, name)
            is_count = count is None or (type(count) is int and 0 < count < 2**63)
            self._require(name, is_count, "a whole number from 1")
        minutes = 1 if self.every_minutes is None else self.every_minutes
        is_number = isinstance(minutes, int | float) and not isinstance(minutes, bool)
        self._require("every_minutes", is_number and 0 < minutes < math.inf, "a number above 0")
        for name in _FLAGS:
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        for name in ("metric", "mlflow"):
            self._require(name, isinstance(getattr(self, name), str | None), "a name")
            require_utf8(name, getattr(self, name) or "")
        if (self.keep_best is None) != (self.metric is None):
            raise Error("keep_best and metric go together")
        self._require("name", isinstance(self.name, str), "a template such as 'step-{step}'")
        check_template(self.name, self.metric)
        message = self.commit_message
        is_text = isinstance(message, str) and bool(message.strip())
        self._require("commit_message", is_text, "a template such as 'Step {step}'")
        require_utf8("commit_message", message)
        check_fields(message, self.metric, "commit message")
        self._require("register", self.register in ("all", "final"), "'all' or 'final'")
        if self.register == "final" and not self.mlflow:
            raise Error("register='final' needs the name of a model in mlflow=")
        is_awaited = inspect.iscoroutinefunction(self.on_export)
        self._require("on_export", not is_awaited, "a function that is not async")
        locations = listed(self.upload)
        self._require(
            "upload", all(p and isinstance(p, str | os.PathLike) for p in locations), "URLs"
        )

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise Error(f"{name} must be {wanted}, not {getattr(self, name)!r}")


@dataclasses.dataclass(frozen=True)
class ConvertOptions(Checkpoints):
    """Options for `convert`, which keeps the weight files' names of the folder that it reads."""

    stem: str = "model"
    extra: frozenset[str] = frozenset()


def listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def is_url(location: object) -> bool:
    return isinstance(location, str) and bool(re.match(r"(?i)[a-z][a-z0-9+]*://", location))


def local_folder(folder: "Folder | Checkpoints") -> Path:
    if isinstance(folder, Checkpoints):
        folder = folder.folder
    text = os.fspath(folder) if isinstance(folder, str | os.PathLike) else None
    if not text or not isinstance(text, str):
        raise Error(f"checkpoints need a folder, not {folder!r}")
    if "\0" in text:
        raise Error("the name of the checkpoint folder holds a null character")
    refuse_broken_url(text)
    if is_url(text):
        raise Error(
            f"checkpoints need a folder on this host, and {text.partition('://')[0]}:// begins a "
            "URL. Give that as Checkpoints(folder, upload=URL)"
        )
    return Path(text).expanduser().absolute()


def bytes_in(size: int | str) -> int:
    """Parses a shard size. As in transformers, a GB is 10**9 bytes, and a GiB 2**30."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if found:
        power = " kmgt".index(found[2] or " ")
        count = int(float(found[1]) * (1024 if found[3] else 1000) ** power)
        if 0 < count < 2**63:
            return count
    raise Error(f"shard_size must be a number of bytes, or a size such as '5GB', not {size!r}")
