"""The order in which the ways that are compared take their turns."""

import random
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

WARM_UP = 2  # rounds, which fill both snapshots' pages

Way = TypeVar("Way")


def shuffled(ways: Iterable[Way], rounds: int) -> Iterator[list[Way]]:
    """The ways of each round, with the warm-up first.

    A way is slower after a long wait, so none may always follow the same one.
    """
    listed, order = list(ways), random.Random(0)
    for _ in range(WARM_UP + rounds):
        yield order.sample(listed, len(listed))


def medians(ways: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Of what each way returns."""
    samples: list[list[float]] = [[] for _ in ways]
    for order in shuffled(range(len(ways)), rounds):
        for number in order:
            samples[number].append(ways[number]())
    return [statistics.median(each[WARM_UP:]) for each in samples]
