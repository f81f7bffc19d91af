"""The interface through which an engine says where a worker's slices go."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from weightsync._engine.loaders import Named
from weightsync._model.tensors import DTYPES
from weightsync._native import TensorInfo
from weightsync._plugin.slicing import Box, extents_of

Pieces = Mapping[str, Sequence[tuple[Box, torch.Tensor]]]  # staged slices, by the tensor's name

_MOST_ON_GPU = 2 << 30  # bytes of whole tensors that a loader may hold there, beside its next one


class Placement:
    """This base class places nothing itself, and leaves every slice to the model's loader."""

    is_ready = True
    """Whether `copies_from` may be called outside of a load."""

    def follow(self, model: Any) -> bool:
        """Begins a load. Returns whether the earlier results of `copies_from` are now wrong."""
        return False

    def copies_from(
        self, info: TensorInfo, box: Box, staged: torch.Tensor
    ) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
        """Returns pairs of a destination and a source, or None if the slice is for the loader."""
        return None

    def finish(self, model: Any, pieces: Pieces) -> None:
        """Runs after the copies, with the slices that are for the loader."""
        raise NotImplementedError

    def served_view(self, info: TensorInfo, box: Box) -> torch.Tensor | None:
        """Returns the memory that the engine serves the slice from, unless it is repacked."""
        return None


def whole_tensors(
    manifest: Sequence[TensorInfo], pieces: Pieces, device: torch.device
) -> Iterator[Named]:
    """Yields a new tensor of the full shape for each entry. Only its staged slices have values.

    The tensors are on the device, unless the loader keeps too many of them, or reads none of one.
    """
    held: list[tuple[StorageWeakRef, int]] = []
    for info in manifest:
        own, place = pieces.get(info.name, ()), torch.device("cpu")
        if own and device.type != "cpu":
            held = [each for each in held if not each[0].expired()]
            place = device if sum(size for _, size in held) <= _MOST_ON_GPU else place
        tensor = torch.empty(info.shape, dtype=DTYPES[info.dtype], device=place)
        for box, staged in own:
            tensor[tuple(slice(*each) for each in box)] = staged.view(extents_of(box))
        if place.type != "cpu":
            held.append((StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))
        yield info.name, tensor
        del tensor


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view of some elements, by which to tell whether an engine has repacked a tensor.

    An odd step meets every position within the tiles that kernels reorder weights by.
    """
    return tensor.data[tuple(slice(None, None, extent // 16 | 1) for extent in tensor.shape)]


def may_be_rescaled(name: str, tensor: torch.Tensor) -> bool:
    """Whether an engine rescales quantised weights can depend on their values."""
    return tensor.element_size() == 1 or "scale" in name
