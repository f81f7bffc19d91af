"""Where in an engine's tensors the checkpoint's tensors lie."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from weightsync._model.hf_layout.conversions import Move
from weightsync._model.hf_layout.parts import Numbers, boxes, strides_of


class Place(NamedTuple):
    """A region of the checkpoint's tensor `name`, as a view within another view."""

    name: str
    shape: Numbers
    offsets: Numbers
    skipped: int  # elements before its first
    extents: Numbers
    strides: Numbers


def places_of(
    moves: Sequence[Move], offsets: Sequence[int], extents: Sequence[int], strides: Sequence[int]
) -> Iterator[Place]:
    """In a view with these strides, which holds that box of the tensor in memory."""
    for name, shape, part in moves:
        for dim, (offset, extent) in enumerate(zip(offsets, extents, strict=True)):
            start = offset - part.offsets[dim]
            part = part.narrowed(dim, max(start, 0), min(start + extent, part.extents[dim]))
        if min(part.extents) <= 0:
            continue

        def skipped(corner: Numbers) -> int:
            return sum((a - b) * step for a, b, step in zip(corner, offsets, strides, strict=True))

        is_packed = part._replace(strides=tuple(strides)).is_in_order()
        if is_packed and part.is_in_order() and math.prod(part.extents) == math.prod(shape):
            zeros = (0,) * len(shape)
            yield Place(name, shape, zeros, skipped(part.offsets), shape, strides_of(shape))
            continue
        for box, first, last, along in boxes(part, shape):
            steps = [1] * len(shape)
            for dim, (axis, _) in along.items():
                steps[axis] = strides[dim]
            sizes = tuple(end + 1 - at for at, end in zip(first, last, strict=True))
            yield Place(name, shape, tuple(first), skipped(box.offsets), sizes, tuple(steps))
