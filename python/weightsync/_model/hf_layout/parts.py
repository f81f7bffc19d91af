"""Boxes of one tensor, as they lie within another."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Numbers = tuple[int, ...]


class Part(NamedTuple):
    """A box of the tensor `source`. `origin` and `strides` count in the other's row-major order."""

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
        """The later one first, as for a stack."""
        return [self.narrowed(dim, at, self.extents[dim]), self.narrowed(dim, 0, at)]

    def is_in_order(self) -> bool:
        steps = zip(self.extents, self.strides, strides_of(self.extents), strict=True)
        return all(extent == 1 or stride == packed for extent, stride, packed in steps)


class Aligned(NamedTuple):
    """A part of which each dimension runs along one of the other tensor's."""

    part: Part
    first: list[int]  # the coordinates there of its first element
    last: list[int]
    along: dict[int, tuple[int, int]]  # by its dimension: the other's, and the step in that

    def placed(self, strides: Sequence[int], origin: int) -> Part:
        """In a third tensor, in which the other has these strides and this origin."""
        origin += sum(at * stride for at, stride in zip(self.first, strides, strict=True))
        steps = [1] * len(self.part.extents)
        for dim, (axis, step) in self.along.items():
            steps[dim] = step * strides[axis]
        return self.part._replace(origin=origin, strides=tuple(steps))


def strides_of(shape: Sequence[int]) -> Numbers:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def whole(source: str, shape: Sequence[int]) -> Part:
    return Part(source, (0,) * len(shape), tuple(shape), 0, strides_of(shape))


def aligned(parts: Iterable[Part], shape: Sequence[int]) -> Iterator[Aligned]:
    """Cuts the parts wherever they go on from the end of one line to the start of another."""
    strides, stack = strides_of(shape), list(parts)[::-1]
    while stack:
        part = stack.pop()
        first = [part.origin // stride % size for stride, size in zip(strides, shape, strict=True)]
        found = Aligned(part, first, list(first), {})
        dims = [dim for dim, extent in enumerate(part.extents) if extent > 1]
        for dim in sorted(dims, key=part.strides.__getitem__):
            axis = next(a for a, s in enumerate(strides) if s <= part.strides[dim] and shape[a] > 1)
            step, rest = divmod(part.strides[dim], strides[axis])
            room = 1 if rest else (shape[axis] - 1 - found.last[axis]) // step + 1
            if room < part.extents[dim]:
                stack += part.halves(dim, room)
                break
            found.along[dim] = axis, step
            found.last[axis] += (part.extents[dim] - 1) * step
        else:
            yield found


def between(
    parts: Iterable[Part], shape: Sequence[int], axis: int, start: int, end: int
) -> Iterator[Aligned]:
    """What the parts have of the other tensor's indices from `start` up to `end`."""
    for found in aligned(parts, shape):
        first, last = found.first[axis], found.last[axis]
        if start <= first and last < end:
            yield found
        elif start <= last and first < end:
            step, dim = max((step, dim) for dim, (a, step) in found.along.items() if a == axis)
            at = -(((first - start) if first < start else (first - end)) // step)
            halves = found.part.halves(dim, min(at, found.part.extents[dim] - 1))
            yield from between(halves[::-1], shape, axis, start, end)


def boxes(part: Part, shape: Sequence[int]) -> Iterator[Aligned]:
    """Cuts the part until each of its pieces is a box of the other tensor too."""
    for found in aligned([part], shape):
        loose = [dim for dim, (_, step) in found.along.items() if step > 1]
        if not loose:
            yield found
            continue
        for at in range(found.part.extents[loose[0]]):
            yield from boxes(found.part.narrowed(loose[0], at, at + 1), shape)
