"""Tensors over memory that the C++ core owns."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from weightsync._model.tensors import DTYPES
from weightsync._native import Pages, TensorInfo


class Unowned(NamedTuple):
    """Where some pages are. Tensors over it neither keep the pages alive, nor keep them in use."""

    address: int
    size: int
    is_on_gpu: bool

    @classmethod
    def of(cls, pages: Pages) -> "Unowned":
        return cls(pages.address, pages.size, pages.is_on_gpu)


def memory_of(pages: Pages | Unowned) -> Any:
    """Returns a Python buffer over the pages, which keeps them alive."""
    memory: Any = (ctypes.c_char * pages.size).from_address(pages.address)
    memory.pages = pages
    return memory


def tensors_in(memory: Any, manifest: list[TensorInfo], offsets: list[int]) -> list[torch.Tensor]:
    """Returns the manifest's tensors as views of `memory`. Each tensor keeps `memory` alive."""
    return [
        torch.frombuffer(memory, dtype=DTYPES[info.dtype], count=count, offset=at).view(info.shape)
        if (count := math.prod(info.shape))
        else torch.empty(info.shape, dtype=DTYPES[info.dtype])
        for info, at in zip(manifest, offsets, strict=True)
    ]


class _CudaArray:
    """GPU bytes for torch to wrap. The tensor keeps this object, and so the pages, alive."""

    def __init__(self, pages: Pages | Unowned, offset: int, size: int) -> None:
        self._pages = pages
        data = (pages.address + offset, False)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": data,
            "version": 2,
        }


def tensor_on_gpu(
    pages: Pages | Unowned, offset: int, dtype: torch.dtype, shape: Sequence[int], gpu: torch.device
) -> torch.Tensor:
    """Returns a tensor over pages on that GPU, which keeps them alive."""
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device=gpu)
    held = _CudaArray(pages, offset, count * dtype.itemsize)
    return torch.as_tensor(held, device=gpu).view(dtype).view(shape)
