"""Reads a folder that torch.distributed.checkpoint has saved."""

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from weightsync._checkpoints.pickled.archives import Archive, LazyTensor, dtype_named
from weightsync._checkpoints.pickled.inert import unpickle
from weightsync._errors import CheckpointError

Numbers = tuple[int, ...]


class ChunkedTensor(NamedTuple):
    shape: Numbers
    dtype: torch.dtype
    chunks: dict[Numbers, Numbers]  # each chunk's shape, by its offsets


def _size(size: Any) -> Numbers:
    return tuple(size.arguments[0] if hasattr(size, "arguments") else size)


class DistributedFolder:
    """Each chunk of a tensor, and each other value, is an archive within one of the files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        metadata = unpickle((folder / ".metadata").read_bytes()).state
        self._homes = {
            (index.state["fqn"], _size(index.state.get("offset") or ())): home.state
            for index, home in metadata["storage_data"].items()
        }
        paths = metadata.get("planner_data")
        paths = paths if type(paths) is dict else {}
        self.keys: dict[str, tuple[Any, ...]] = {}
        """The nested keys that each entry's name was joined from."""
        self.chunked: dict[str, ChunkedTensor] = {}
        for name, entry in metadata["state_dict_metadata"].items():
            self.keys[name] = tuple(paths.get(name, (name,)))
            if entry.name.endswith("TensorStorageMetadata"):
                chunks = (chunk.state for chunk in entry.state["chunks"])
                self.chunked[name] = ChunkedTensor(
                    _size(entry.state["size"]),
                    dtype_named(entry.state["properties"].state[0].name),
                    {_size(chunk["offsets"]): _size(chunk["sizes"]) for chunk in chunks},
                )

    def tensors(self) -> dict[str, LazyTensor]:
        return {
            name: LazyTensor(
                shape, dtype, functools.partial(self.read, name), is_nested=len(self.keys[name]) > 1
            )
            for name, (shape, dtype, _) in self.chunked.items()
        }

    def _file_of(self, home: dict[str, Any]) -> tuple[Path, int]:
        """Returns the file of an archive, and where the archive ends in it."""
        file = Path(home["relative_path"])
        if file.is_absolute() or ".." in file.parts:
            raise CheckpointError(f"{file} lies outside the folder")
        if home.get("transform_descriptors"):
            raise CheckpointError(f"it is stored through {home['transform_descriptors']}")
        end = home["offset"] + home["length"]
        if (self._folder / file).stat().st_size < end:
            raise CheckpointError(f"{file} is cut short")
        return self._folder / file, end

    def require_whole(self) -> None:
        """Checks that each file reaches the end of its last archive, and reads none of them."""
        homes = sorted(self._homes.values(), key=lambda home: home["offset"])
        for home in {home["relative_path"]: home for home in homes}.values():
            self._file_of(home)

    def value(self, name: str) -> Any:
        """Reads an entry that is not a tensor. Objects in it are Stubs."""
        return Archive(*self._file_of(self._homes[name, ()])).root

    def read(self, name: str, rows: range | None = None) -> torch.Tensor:
        """Reads a tensor, or only some of its rows from the chunks that have them."""
        shape, dtype, chunks = self.chunked[name]
        if not shape:
            return self._chunk(name, ()).to(dtype)
        rows = range(shape[0]) if rows is None else rows
        joined, covered = torch.empty((len(rows), *shape[1:]), dtype=dtype, device="cpu"), 0
        for corner, extents in chunks.items():
            first, end = max(corner[0], rows.start), min(corner[0] + extents[0], rows.stop)
            if first < end and (name, corner) in self._homes:
                others = (slice(at, at + n) for at, n in zip(corner[1:], extents[1:], strict=True))
                part = self._chunk(name, corner)[first - corner[0] : end - corner[0]]
                joined[(slice(first - rows.start, end - rows.start), *others)] = part
                covered += math.prod(part.shape)
        if covered != joined.numel():
            raise CheckpointError("its chunks do not cover it")
        return joined

    def _chunk(self, name: str, corner: Numbers) -> torch.Tensor:
        file, end = self._file_of(self._homes[name, corner])
        archive = Archive(file, end)
        chunk = archive.tensor(archive.root)
        if chunk is None:
            raise CheckpointError(f"{file.name} has no tensor where .metadata says")
        return chunk.read()
