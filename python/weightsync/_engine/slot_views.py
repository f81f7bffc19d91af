"""Finds a checkpoint's tensors inside an engine tensor that has another layout (e.g. fused)."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from weightsync._model.hf_layout.conversions import Move
from weightsync._model.hf_layout.parts import Numbers, boxes, strides_of
from weightsync._model.tensors import DTYPES
from weightsync._native import TensorView


class SlotView(NamedTuple):
    """A slice of the checkpoint's tensor `name`, as a strided view of an engine's tensor.

    `shape` is the full checkpoint tensor's. `offsets` and `extents` give the slice within it.
    """

    name: str
    shape: Numbers
    offsets: Numbers
    start_element: int  # the view's offset in the engine's tensor, in elements
    extents: Numbers
    strides: Numbers


def views_at(places: Sequence[SlotView], tensor: TensorView) -> list[TensorView]:
    """Returns the memory of each slot inside an engine tensor."""
    address, dtype, device = tensor.address, tensor.dtype, tensor.device
    size = DTYPES[dtype].itemsize
    return [
        TensorView(address + at.start_element * size, dtype, at.extents, at.strides, device)
        for at in places
    ]


def places_of(
    moves: Sequence[Move], offsets: Sequence[int], extents: Sequence[int], strides: Sequence[int]
) -> Iterator[SlotView]:
    """Yields the slots inside one engine tensor.

    The tensor has these `strides`, and holds the box (`offsets`, `extents`) of the model's tensor
    that `moves` describe.
    """
    for name, shape, part in moves:
        for dim, (offset, extent) in enumerate(zip(offsets, extents, strict=True)):
            start = offset - part.offsets[dim]
            part = part.narrowed(dim, max(start, 0), min(start + extent, part.extents[dim]))
        if min(part.extents) <= 0:
            continue

        def start_element(corner: Numbers) -> int:
            return sum((a - b) * step for a, b, step in zip(corner, offsets, strides, strict=True))

        is_packed = part._replace(strides=tuple(strides)).is_in_order()
        if is_packed and part.is_in_order() and math.prod(part.extents) == math.prod(shape):
            zeros = (0,) * len(shape)
            yield SlotView(
                name, shape, zeros, start_element(part.offsets), shape, strides_of(shape)
            )
            continue
        for box, first, last, along in boxes(part, shape):
            steps = [1] * len(shape)
            for dim, (axis, _) in along.items():
                steps[axis] = strides[dim]
            sizes = tuple(end + 1 - at for at, end in zip(first, last, strict=True))
            yield SlotView(
                name, shape, tuple(first), start_element(box.offsets), sizes, tuple(steps)
            )
