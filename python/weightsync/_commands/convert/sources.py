"""Lists the tensors of each kind of checkpoint."""

import functools
import math
import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from weightsync import _native
from weightsync._checkpoints.state.stored import MappedTensors
from weightsync._commands.convert.archives import Archive, LazyTensor, dtype_named
from weightsync._commands.convert.inert import unpickle
from weightsync._errors import CheckpointError
from weightsync._model.tensors import DTYPES


def tensors_in(path: Path) -> dict[str, LazyTensor]:
    if (path / ".metadata").is_file():
        return _of_distributed(path)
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


def _size(size: Any) -> tuple[int, ...]:
    return tuple(size.arguments[0] if hasattr(size, "arguments") else size)


def _of_distributed(folder: Path) -> dict[str, LazyTensor]:
    """Lists a torch.distributed.checkpoint. Each chunk is an archive within one of its files."""
    metadata = unpickle((folder / ".metadata").read_bytes()).state
    homes = {
        (index.state["fqn"], _size(index.state.get("offset") or ())): home.state
        for index, home in metadata["storage_data"].items()
    }
    tensors = {}
    paths = metadata.get("planner_data")  # the keys that each name was joined from
    nested = {name for name, keys in paths.items() if len(keys) > 1} if type(paths) is dict else ()
    for name, entry in metadata["state_dict_metadata"].items():
        if entry.name.endswith("TensorStorageMetadata"):
            shape, properties = _size(entry.state["size"]), entry.state["properties"].state
            dtype = dtype_named(properties[0].name)
            corners = [_size(chunk.state["offsets"]) for chunk in entry.state["chunks"]]
            chunks = [(corner, homes.get((name, corner))) for corner in dict.fromkeys(corners)]
            read = functools.partial(_join, folder, shape, dtype, chunks)
            tensors[name] = LazyTensor(shape, dtype, read, is_nested=name in nested)
    return tensors


def _join(folder: Path, shape: Any, dtype: torch.dtype, chunks: list[Any]) -> torch.Tensor:
    whole, covered = torch.empty(shape, dtype=dtype), 0
    for corner, home in chunks:
        if home is None:
            continue
        file = Path(home["relative_path"])
        if file.is_absolute() or ".." in file.parts:
            raise CheckpointError(f"{file} lies outside the folder")
        if home.get("transform_descriptors"):
            raise CheckpointError(f"it is stored through {home['transform_descriptors']}")
        end = home["offset"] + home["length"]
        if (folder / file).stat().st_size < end:
            raise CheckpointError(f"{file} is cut short")
        archive = Archive(folder / file, end)
        chunk = archive.tensor(archive.root)
        if chunk is None:
            raise CheckpointError(f"{file} has no tensor where .metadata says")
        box = tuple(slice(at, at + n) for at, n in zip(corner, chunk.shape, strict=True))
        whole[box] = chunk.read()
        covered += math.prod(chunk.shape)
    if covered != whole.numel():
        raise CheckpointError("its chunks do not cover it")
    return whole
