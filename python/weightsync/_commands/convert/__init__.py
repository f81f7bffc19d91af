"""`weightsync convert`. It gathers a model from its files, and a publisher saves that."""

import contextlib
import importlib.util
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from weightsync import _native
from weightsync._checkpoints.options import Checkpoints
from weightsync._commands.convert import assembly, selection, sources
from weightsync._commands.convert.archives import Lazy
from weightsync._commands.convert.spill import Spill
from weightsync._errors import CheckpointError, Error
from weightsync._publisher import Publisher

_OF_A_TOKENIZER = (
    *("tokenizer*", "*.model", "vocab.*", "merges.txt", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.*", "*processor_config.json"),
)


class _Copies:
    """In place of a tokenizer, as loading one may run its code."""

    def __init__(self, *folders: Path | None) -> None:
        """Later ones count."""
        self._files = [
            file
            for each in filter(None, folders)
            for name in _OF_A_TOKENIZER
            for file in each.glob(name)
        ]

    def save_pretrained(self, folder: str) -> None:
        for file in filter(Path.is_file, self._files):
            Path(folder, file.name).write_bytes(file.read_bytes())


def located(name: str, with_weights: bool) -> Path:
    """A path, or else a model on the Hub."""
    path = Path(name).expanduser()
    may_be_a_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.exists()
    if path.exists() or not may_be_a_name or not importlib.util.find_spec("huggingface_hub"):
        return path
    from huggingface_hub import snapshot_download

    patterns = ["*.json", *_OF_A_TOKENIZER, *(["*.safetensors"] if with_weights else [])]
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))


@contextlib.contextmanager
def errors_of(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file may fail anywhere in its library
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        raise CheckpointError(f"cannot {action}: {kind}{' '.join(str(error).split())}") from error


def tool_for(spill: Spill, model: Any, **options: Any) -> Publisher:
    publisher = Publisher.__new__(Publisher)
    publisher._tool = spill
    Publisher.__init__(publisher, model, snapshot=False, **options)
    return publisher


def require_intact(folder: Path) -> None:
    if (folder / "weightsync.json").exists():
        for text, is_vital in json.loads(_native.damage_in(os.fsencode(folder), 0, 1)):
            if is_vital:
                raise CheckpointError(f"{folder} is damaged: {text}")


def load(
    source: Path, config: Path | None, adapter: Path | None, key: str | None, spill: Spill
) -> Any:
    for folder in filter(None, (source, adapter)):
        require_intact(folder)
    tensors = selection.unwrapped(sources.tensors_in(source))
    if not tensors:
        raise CheckpointError("it holds no tensors")
    if config is not None:
        return assembly.model_from(tensors, config, key, adapter, spill)
    if adapter is not None:
        raise CheckpointError("an adapter is merged only into a model that has a --config")
    if key is None:
        key = selection.key_without_a_config(tensors)
    return _as_they_are(selection.under(key, tensors), spill)


def _as_they_are(tensors: dict[str, Lazy], spill: Spill) -> dict[str, torch.Tensor]:
    if any(".lora_" in name for name in tensors):
        raise CheckpointError("it has LoRA's factors. To merge them, give --config and --adapter")
    made: dict[object, torch.Tensor] = {}
    for done, (name, lazy) in enumerate(tensors.items(), 1):
        if lazy.identity not in made:
            value = assembly.read(name, tensors)
            made[lazy.identity] = spill.empty(value.shape, value.dtype).copy_(value)
        spill.advance("reading", done / len(tensors))
    return {name: made[lazy.identity] for name, lazy in tensors.items()}


def run(
    source: str,
    out: str,
    config: str | None,
    adapter: str | None,
    key: str | None,
    dtype: str | None,
    shard_size: str,
) -> None:
    target = Path(out).expanduser().absolute()
    with errors_of(f"convert {source}"), contextlib.ExitStack() as stack:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise CheckpointError(f"{target} already exists. Name a new folder")
        path = located(source, with_weights=True)
        home = located(config, with_weights=False) if config else path
        if config and home.is_file():
            if home.name != "config.json":
                raise CheckpointError(f"--config must be a folder or its config.json, not {config}")
            home = home.parent
        has_config = bool(config) or (home / "config.json").exists()
        added = located(adapter, with_weights=True) if adapter else None
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(".tmp", ".convert-", target.parent)
        )
        checkpoints = Checkpoints(
            folder,
            tokenizer=_Copies(home, added) if has_config else None,
            dtype=getattr(torch, dtype) if dtype else None,
            shard_size=shard_size,
        )
        spill = stack.enter_context(contextlib.closing(Spill(Path(folder))))
        model = load(path, home if has_config else None, added, key, spill)
        with tool_for(spill, model, checkpoints=checkpoints) as publisher:
            saved = publisher.save(0).wait().checkpoint
        os.rename(str(saved), target)
    print(target if has_config else f"{target} (with no config.json, as no --config was given)")
