"""Reads the tensors in a torch.save file, which is a zip archive with a pickle in it."""

import dataclasses
import io
import math
import struct
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from weightsync._checkpoints.pickled.inert import Stub, unpickle
from weightsync._errors import CheckpointError

_STORAGES = {
    "Float": torch.float32,
    "BFloat16": torch.bfloat16,
    "Half": torch.float16,
    "Double": torch.float64,
    "ComplexFloat": torch.complex64,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
}
_LARGEST_PICKLE = 1 << 30
_DEEPEST = 16


@dataclasses.dataclass(frozen=True)
class LazyTensor:
    """A tensor that is not read until it is needed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]
    identity: object = dataclasses.field(default_factory=object)  # equal if tied
    is_nested: bool = False  # whether it is in a dict below the checkpoint's top level


def dtype_named(name: str) -> torch.dtype:
    name = name.rpartition(".")[2]
    dtype = _STORAGES.get(name.removesuffix("Storage"), vars(torch).get(name))
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"it has a tensor of the unknown kind {name}")
    return dtype


class _TruncatedFile(io.FileIO):
    """A file that seems to end at `end`, so that zipfile finds an archive in the middle of it.

    zipfile already tolerates bytes before an archive.
    """

    end = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        return super().seek(self.end + offset) if whence == 2 else super().seek(offset, whence)

    def read(self, size: int | None = -1) -> bytes:
        left = max(self.end - self.tell(), 0)
        return super().read(left if size is None or size < 0 else min(size, left))


class Archive:
    """A torch.save archive that ends at the offset `end` of a file."""

    def __init__(self, path: Path, end: int) -> None:
        self._path = path
        with _TruncatedFile(path) as file:
            file.end = end
            with zipfile.ZipFile(file) as archive:
                self._members = {m.filename.partition("/")[2]: m for m in archive.infolist()}
                if "data.pkl" not in self._members:
                    raise CheckpointError("torch.save has not written it")
                if self._members["data.pkl"].file_size > _LARGEST_PICKLE:
                    raise CheckpointError("its pickle is larger than the limit of 1 GiB")
                self.root = unpickle(archive.read(self._members["data.pkl"]))

    def tensors(self) -> dict[str, LazyTensor]:
        """Returns all tensors, named by their nested keys joined with dots."""
        return dict(self._within(self.root, "", (), set()))

    def _within(
        self, value: Any, prefix: str, path: tuple[int, ...], without_tensors: set[int]
    ) -> Iterator[tuple[str, LazyTensor]]:
        if (tensor := self.tensor(value)) is not None:
            yield prefix[:-1], dataclasses.replace(tensor, is_nested=len(path) > 1)
            return
        entries = value.entries if isinstance(value, Stub) else value
        if (
            not isinstance(entries, dict)
            or id(value) in (*path, *without_tensors)
            or len(path) > _DEEPEST
        ):
            return
        without_tensors.add(id(value))  # removed again if a tensor is found in it
        for key, inner in entries.items():
            for found in self._within(
                inner, f"{prefix}{key}.", (*path, id(value)), without_tensors
            ):
                without_tensors.discard(id(value))
                yield found

    def tensor(self, value: Any) -> LazyTensor | None:
        name = value.name.removeprefix("torch._utils._rebuild_") if isinstance(value, Stub) else ""
        if name in ("parameter", "parameter_with_state"):
            return self.tensor(value.arguments[0])
        if name in ("tensor_v2", "tensor_v3"):
            storage, offset, shape, strides = value.arguments[:4]
            _, kind, key, *_ = storage.arguments[0]
            dtype = dtype_named((value.arguments[6] if name == "tensor_v3" else kind).name)
            place = key, offset, tuple(shape), tuple(strides), dtype
            return LazyTensor(tuple(shape), dtype, lambda: self._read(*place), (self._path, place))
        if name == "torch._tensor._rebuild_from_type_v2" or name.endswith(".ShardedTensor"):
            return LazyTensor((), torch.float32, _refuse_subclass)
        return None

    def _read(
        self, key: str, offset: int, shape: Any, strides: Any, dtype: torch.dtype
    ) -> torch.Tensor:
        if math.prod(shape) == 0:
            return torch.empty(shape, dtype=dtype)
        member = self._members[f"data/{key}"]
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        if member.compress_type or (offset + span) * dtype.itemsize > member.file_size:
            raise CheckpointError("a tensor is compressed, or lies outside its storage")
        data = bytearray(span * dtype.itemsize)
        with self._path.open("rb") as file:
            file.seek(member.header_offset + 26)
            file.seek(sum(struct.unpack("<HH", file.read(4))) + offset * dtype.itemsize, 1)
            if file.readinto(data) != len(data):
                raise CheckpointError("it is cut short")
        return torch.frombuffer(data, dtype=dtype).as_strided(shape, strides)


def _refuse_subclass() -> torch.Tensor:
    raise CheckpointError(
        "it has a tensor subclass, such as one rank's shard. Save the full state dict, or save "
        "with torch.distributed.checkpoint"
    )
