"""Lists the tensors of each kind of checkpoint."""

import functools
import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from weightsync import _native
from weightsync._checkpoints.pickled.archives import Archive, LazyTensor
from weightsync._checkpoints.pickled.distributed import DistributedFolder
from weightsync._checkpoints.state.stored import MappedTensors
from weightsync._errors import CheckpointError
from weightsync._model.tensors import DTYPES


def tensors_in(path: Path) -> dict[str, LazyTensor]:
    if (path / ".metadata").is_file():
        return DistributedFolder(path).tensors()
    if path.is_dir():
        if any(path.glob("*.distcp")):
            raise CheckpointError("it has no .metadata, so its save has not ended")
        pickled = sorted([*path.glob("pytorch_model.bin"), *path.glob("pytorch_model-*-of-*.bin")])
        if pickled and not any(path.glob("model*.safetensors")):
            return {name: each for file in pickled for name, each in tensors_in(file).items()}
        return _of_safetensors(_native.map_folder(os.fsencode(path)))
    if not path.is_file():
        raise CheckpointError("there is no such file or folder")
    if path.suffix.lower() == ".safetensors":
        return _of_safetensors(_native.map_file(os.fsencode(path)))
    if not zipfile.is_zipfile(path):
        raise CheckpointError(
            "it is cut short, or torch.save of torch 1.6 or later has not made it"
        )
    return Archive(path, path.stat().st_size).tensors()


def _of_safetensors(found: list[Any]) -> dict[str, LazyTensor]:
    mapped = MappedTensors(found)

    def read(name: str) -> torch.Tensor:
        mapped.forget()
        return mapped[name]

    return {
        name: LazyTensor(tuple(i.shape), DTYPES[i.dtype], functools.partial(read, name), i.name)
        for i, *_ in found
        for name in i.names
    }
