"""Views of a checkpoint tensor, described so that they can be taken from a slice of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from weightsync._plugin.slicing import Box, whole_box


class Window(NamedTuple):
    """The arguments of `as_strided`. The offset counts from the first element of a tensor."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: torch.Tensor, first: int = 0) -> "Window":
        return cls(tuple(view.shape), view.stride(), int(view.storage_offset()) - first)

    def into(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_strided(self.sizes, self.strides, tensor.storage_offset() + self.offset)

    def box_in(self, shape: Sequence[int]) -> Box:
        """Returns a box of a contiguous tensor that contains this window."""
        if not math.prod(shape):
            return whole_box(shape)
        strides = _strides_of(shape)
        first = [self.offset // each % extent for each, extent in zip(strides, shape, strict=True)]
        last = list(first)
        for size, stride in zip(self.sizes, self.strides, strict=True):
            if size > 1 and stride:
                dimension = _dimension_for(stride, shape, strides)
                step, rest = divmod(stride, strides[dimension])
                last[dimension] += (size - 1) * step
                if rest or last[dimension] >= shape[dimension]:
                    return whole_box(shape)
        return tuple((start, end + 1) for start, end in zip(first, last, strict=True))

    def into_slice(self, held: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """`held` is contiguous. It holds the whole tensor, or only `box_in(shape)`."""
        if tuple(held.shape) == tuple(shape):
            return self.into(held)
        strides, own = _strides_of(shape), []
        for size, stride in zip(self.sizes, self.strides, strict=True):
            if size > 1 and stride:
                dimension = _dimension_for(stride, shape, strides)
                own.append(stride // strides[dimension] * held.stride(dimension))
            else:
                own.append(stride and 1)
        return Window(self.sizes, tuple(own), 0).into(held)


def _strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dimension + 1 :]) for dimension in range(len(shape))]


def _dimension_for(stride: int, shape: Sequence[int], strides: list[int]) -> int:
    """Returns the outermost dimension that a step of `stride` elements moves along."""
    return next(i for i, each in enumerate(strides) if shape[i] > 1 and each <= stride)
