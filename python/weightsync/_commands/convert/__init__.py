"""`weightsync convert`: assembles a model from a checkpoint, and saves it with a Publisher."""

import contextlib
import importlib.util
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from weightsync._checkpoints.options import ConvertOptions
from weightsync._checkpoints.pickled import selection
from weightsync._checkpoints.pickled.archives import LazyTensor
from weightsync._checkpoints.sources import damage_in
from weightsync._commands.convert import assembly, other_files, sources
from weightsync._commands.convert.spill import Spill
from weightsync._commands.convert.verbatim import HfFolder
from weightsync._errors import CheckpointError, Error, NonFinite
from weightsync._trainer.publisher import Publisher


def located(name: str, with_weights: bool) -> Path:
    """Returns a local path for `name`, which is a path or a Hub model that is then downloaded."""
    path = Path(name).expanduser()
    may_be_a_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.exists()
    if path.exists() or not may_be_a_name or not importlib.util.find_spec("huggingface_hub"):
        return path
    from huggingface_hub import snapshot_download

    wanted = None if with_weights else list(other_files.OF_A_CONFIG)
    unwanted = list(other_files.OTHER_FORMATS)
    return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=unwanted))


@contextlib.contextmanager
def errors_of(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file may fail anywhere in its library
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        raise CheckpointError(f"cannot {action}: {kind}{' '.join(str(error).split())}") from error


def make_publisher(spill: Spill, model: Any, force: bool = False, **options: Any) -> Publisher:
    """Creates a Publisher that reports progress to `spill`. The hook is not a public option."""
    publisher = Publisher.__new__(Publisher)
    publisher._on_bucket, publisher._force = spill.on_bucket, force
    Publisher.__init__(publisher, model, snapshot=False, **options)
    return publisher


def require_intact(folder: Path) -> None:
    if (folder / "weightsync.json").exists():
        for text, is_vital in damage_in(folder):
            if is_vital:
                raise CheckpointError(f"{folder} is damaged: {text}")


def tensors_in(source: Path) -> dict[str, LazyTensor]:
    require_intact(source)
    tensors = selection.unwrapped(sources.tensors_in(source))
    if not tensors:
        raise CheckpointError("it holds no tensors")
    return tensors


def load(
    source: Path,
    tensors: dict[str, LazyTensor],
    config: Path | None,
    adapter: Path | None,
    key: str | None,
    spill: Spill,
    base: Path | None = None,
) -> Any:
    if adapter is not None:
        require_intact(adapter)
    if config is not None:
        frozen = tensors_in(base) if base else None
        return assembly.model_from(tensors, config, config == source, key, adapter, spill, frozen)
    if adapter is not None:
        raise CheckpointError("an adapter is merged only into a model that has a --config")
    if any(".lora_" in name for name in tensors if name.startswith(key or "")):
        raise CheckpointError("it has LoRA's factors. To merge them, give --config and --adapter")
    if key is None:
        key = selection.key_without_a_config(tensors)
    return _copy_tensors(selection.under(key, tensors), spill)


def _copy_tensors(
    tensors: dict[str, LazyTensor], spill: Spill, dtypes: dict[str, torch.dtype] | None = None
) -> dict[str, torch.Tensor]:
    """Copies tensors into `spill` under their own names. Casts only those in `dtypes`."""
    made: dict[object, torch.Tensor] = {}
    for done, (name, lazy) in enumerate(tensors.items(), 1):
        if lazy.identity not in made:
            value = assembly.read(name, tensors)
            dtype = (dtypes or {}).get(name, value.dtype)
            made[lazy.identity] = copy = spill.empty(value.shape, dtype).copy_(value)
            if dtype != value.dtype and not torch.equal(copy.isinf(), value.isinf()):
                raise NonFinite(f"{name} has values that are too large for {dtype}")
        spill.advance("reading", done / len(tensors))
    return {name: made[lazy.identity] for name, lazy in tensors.items()}


def _verbatim(source: Path, tensors: dict[str, LazyTensor], dtype: str | None) -> HfFolder | None:
    """Returns an HfFolder if from_pretrained would load the folder as it is, and else None."""
    if (source / ".metadata").exists() or assembly.split_off_adapter(tensors)[1]:
        return None
    verbatim = HfFolder(source, tensors, dtype)
    return None if verbatim.is_under_a_key() else verbatim


def _other_files(source: Path, config: Path, adapter: Path | None) -> dict[str, Path]:
    if config == source and not (source / ".metadata").exists():
        files = other_files.all_in(source)
    else:
        files = other_files.matching(config, other_files.OF_A_CONFIG)
    if adapter is None:
        return files
    # Leave out adapter files, which from_pretrained would apply on top of the merged weights.
    files = {name: path for name, path in files.items() if not name.startswith("adapter_")}
    return files | other_files.matching(adapter, other_files.OF_A_TOKENIZER)


def run(
    source: str,
    out: str,
    config: str | None,
    adapter: str | None,
    key: str | None,
    dtype: str | None,
    shard_size: str,
    base: str | None = None,
) -> None:
    target = Path(out).expanduser().absolute()
    with errors_of(f"convert {source}"), contextlib.ExitStack() as stack:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise CheckpointError(f"{target} already exists. Name a new folder")
        path = located(source, with_weights=True)
        frozen = located(base, with_weights=True) if base else None
        home = located(config, with_weights=False) if config else frozen or path
        if config and home.is_file():
            if home.name != "config.json":
                raise CheckpointError(f"--config must be a folder or its config.json, not {config}")
            home = home.parent
        home = path if home.resolve() == path.resolve() else home
        has_config = bool(config or base) or (home / "config.json").exists()
        added = located(adapter, with_weights=True) if adapter else None
        tensors = tensors_in(path)
        verbatim = None
        if has_config and not (config or base or adapter or key):
            verbatim = _verbatim(path, tensors, dtype)
        dtypes = verbatim.dtypes() if verbatim else None
        copies = other_files.FileCopier(
            _other_files(path, home, added) if has_config else {},
            {"config.json": verbatim.config_text()} if verbatim else {},
        )
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(".tmp", ".convert-", target.parent)
        )
        checkpoints = ConvertOptions(
            folder,
            tokenizer=copies,
            dtype=getattr(torch, dtype) if dtype and dtypes is None else None,
            shard_size=shard_size,
            stem=verbatim.stem if verbatim else "model",
            extra=verbatim.extra if verbatim else frozenset(),
        )
        spill = stack.enter_context(contextlib.closing(Spill(Path(folder))))
        if verbatim:
            model = _copy_tensors(verbatim.tensors, spill, dtypes)
        else:
            model = load(path, tensors, home if has_config else None, added, key, spill, frozen)
        with make_publisher(spill, model, checkpoints=checkpoints) as publisher:
            saved = Path(str(publisher.save(0).wait().checkpoint))
        copies.copy_the_rest(saved)
        os.rename(saved, target)
    remark = "" if has_config else " (with no config.json, as no --config was given)"
    if (path / "trainable.safetensors").exists() and not base:
        remark = " (with only the trainable parameters. For a whole model, give --base)"
    print(f"{target}{remark}")
