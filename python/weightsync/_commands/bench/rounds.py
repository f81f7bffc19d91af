"""Runs the methods ("ways") that a benchmark compares in rounds, each in a shuffled order."""

import random
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

WARM_UP = 2  # untimed rounds, which fault in the pages of both snapshots

Way = TypeVar("Way")


def shuffled(ways: Iterable[Way], rounds: int) -> Iterator[list[Way]]:
    """Yields the order of the methods for each round, starting with the warm-up rounds.

    A method is slower after a long wait, so no method may always follow the same other method.
    """
    listed, order = list(ways), random.Random(0)
    for _ in range(WARM_UP + rounds):
        yield order.sample(listed, len(listed))


def medians(ways: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Returns the median of each function's results, without the warm-up rounds."""
    samples: list[list[float]] = [[] for _ in ways]
    for order in shuffled(range(len(ways)), rounds):
        for number in order:
            samples[number].append(ways[number]())
    return [statistics.median(each[WARM_UP:]) for each in samples]
