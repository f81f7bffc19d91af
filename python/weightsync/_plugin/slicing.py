"""Decides which slices of each tensor a worker receives. Pure functions."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

Box = tuple[tuple[int, int], ...]  # a start and a stop for each dimension
Needs = Mapping[int, Sequence[Box]]  # the boxes that a worker loads, by the tensor's index


def slices_of(
    worker: int, shapes: Sequence[Sequence[int]], needs: Sequence[Needs]
) -> list[tuple[int, Box]]:
    """Returns the worker's slices, each with its tensor's index. `needs` has all workers'.

    A tensor's digest can be checked only if the slices tile the tensor. If the boxes do not, each
    worker that has a box gets the whole tensor.
    The workers take turns with the tensors that none of them loads.
    """
    distinct: dict[int, set[Box]] = defaultdict(set)
    for each in needs:
        for index, boxes in each.items():
            distinct[index].update(boxes)
    slices = []
    for index, shape in enumerate(shapes):
        own, of_all = needs[worker].get(index, ()), frozenset(distinct[index])
        if own and _tile(tuple(shape), of_all):
            slices += [(index, box) for box in own]
        elif own or (not of_all and index % len(needs) == worker):
            slices.append((index, whole_box(shape)))
    return slices


def whole_box(shape: Sequence[int]) -> Box:
    return tuple((0, extent) for extent in shape)


def extents_of(box: Box) -> list[int]:
    return [stop - start for start, stop in box]


def within(inner: Box, outer: Box) -> tuple[slice, ...] | None:
    """Returns where `inner` lies in a tensor that holds `outer`, or None if it does not."""
    pairs = list(zip(inner, outer, strict=True))
    if any(start < first or stop > end for (start, stop), (first, end) in pairs):
        return None
    return tuple(slice(start - first, stop - first) for (start, stop), (first, _) in pairs)


@functools.lru_cache(maxsize=1024)
def _tile(shape: tuple[int, ...], boxes: frozenset[Box]) -> bool:
    is_complete = sum(math.prod(extents_of(box)) for box in boxes) == math.prod(shape)
    return is_complete and not any(itertools.starmap(_overlap, itertools.combinations(boxes, 2)))


def _overlap(first: Box, second: Box) -> bool:
    return all(max(a[0], b[0]) < min(a[1], b[1]) for a, b in zip(first, second, strict=True))
