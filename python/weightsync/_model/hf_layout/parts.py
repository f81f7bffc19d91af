"""Index arithmetic for boxes of a source tensor that are laid out inside a target tensor."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Numbers = tuple[int, ...]


class Part(NamedTuple):
    """A box of the tensor `source`. `origin` and `strides` place it in the flattened target."""

    source: str
    offsets: Numbers
    extents: Numbers
    origin: int
    strides: Numbers

    def narrowed(self, dim: int, start: int, end: int) -> "Part":
        offsets, extents = list(self.offsets), list(self.extents)
        offsets[dim], extents[dim] = offsets[dim] + start, end - start
        origin = self.origin + start * self.strides[dim]
        return Part(self.source, tuple(offsets), tuple(extents), origin, self.strides)

    def halves(self, dim: int, at: int) -> list["Part"]:
        """Splits the part at `at`. The later half comes first, ready to push on a stack."""
        return [self.narrowed(dim, at, self.extents[dim]), self.narrowed(dim, 0, at)]

    def is_in_order(self) -> bool:
        steps = zip(self.extents, self.strides, strides_of(self.extents), strict=True)
        return all(extent == 1 or stride == packed for extent, stride, packed in steps)


class AlignedPart(NamedTuple):
    """A part whose dimensions each run along one dimension of the target."""

    part: Part
    first: list[int]  # its first element's coordinates in the target
    last: list[int]
    along: dict[int, tuple[int, int]]  # its dimension -> (the target's dimension, the step in it)

    def placed(self, strides: Sequence[int], origin: int) -> Part:
        """Returns the part within a third tensor, where the target has these strides and origin."""
        origin += sum(at * stride for at, stride in zip(self.first, strides, strict=True))
        steps = [1] * len(self.part.extents)
        for dim, (axis, step) in self.along.items():
            steps[dim] = step * strides[axis]
        return self.part._replace(origin=origin, strides=tuple(steps))


def strides_of(shape: Sequence[int]) -> Numbers:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def whole(source: str, shape: Sequence[int]) -> Part:
    return Part(source, (0,) * len(shape), tuple(shape), 0, strides_of(shape))


def aligned(parts: Iterable[Part], shape: Sequence[int]) -> Iterator[AlignedPart]:
    """Splits the parts wherever they wrap from one row of the target to the next."""
    strides, stack = strides_of(shape), list(parts)[::-1]
    while stack:
        part = stack.pop()
        first = [part.origin // stride % size for stride, size in zip(strides, shape, strict=True)]
        found = AlignedPart(part, first, list(first), {})
        dims = [dim for dim, extent in enumerate(part.extents) if extent > 1]
        for dim in sorted(dims, key=part.strides.__getitem__):
            axis = next(a for a, s in enumerate(strides) if s <= part.strides[dim] and shape[a] > 1)
            step, rest = divmod(part.strides[dim], strides[axis])
            fitting = 1 if rest else (shape[axis] - 1 - found.last[axis]) // step + 1
            if fitting < part.extents[dim]:
                stack += part.halves(dim, fitting)
                break
            found.along[dim] = axis, step
            found.last[axis] += (part.extents[dim] - 1) * step
        else:
            yield found


def between(
    parts: Iterable[Part], shape: Sequence[int], axis: int, start: int, end: int
) -> Iterator[AlignedPart]:
    """Yields what lies within the indices [start, end) of the target's dimension `axis`."""
    for found in aligned(parts, shape):
        first, last = found.first[axis], found.last[axis]
        if start <= first and last < end:
            yield found
        elif start <= last and first < end:
            step, dim = max((step, dim) for dim, (a, step) in found.along.items() if a == axis)
            at = -(((first - start) if first < start else (first - end)) // step)
            halves = found.part.halves(dim, min(at, found.part.extents[dim] - 1))
            yield from between(halves[::-1], shape, axis, start, end)


def boxes(part: Part, shape: Sequence[int]) -> Iterator[AlignedPart]:
    """Splits the part until each piece is also a box of the target."""
    for found in aligned([part], shape):
        loose = [dim for dim, (_, step) in found.along.items() if step > 1]
        if not loose:
            yield found
            continue
        for at in range(found.part.extents[loose[0]]):
            yield from boxes(found.part.narrowed(loose[0], at, at + 1), shape)
