"""Slots that hold a slice of a full tensor: those that users list, and those of a DTensor."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Sequence

import torch
from torch.distributed.tensor import DTensor

from weightsync._errors import Error
from weightsync._model.sharding.dtensor import held_slices, splits_of


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """`tensor` holds the checkpoint's tensor `name`, or the slice that starts at `offsets`."""

    name: str
    tensor: torch.Tensor
    _: dataclasses.KW_ONLY
    shape: Sequence[int] | None = None
    """The shape of the full tensor. By default, `tensor.shape`."""
    offsets: Sequence[int] | None = None
    """Where the slice starts in each dimension. By default, zeros."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.tensor, torch.Tensor):
            raise Error(
                f"a slot needs a name and a tensor, not {self.name!r} and a "
                f"{type(self.tensor).__name__}"
            )
        self._normalise("shape", self.tensor.shape)
        self._normalise("offsets", [0] * self.tensor.ndim)

    def _normalise(self, field: str, default: Sequence[int]) -> None:
        given = getattr(self, field)
        try:
            numbers = tuple(map(operator.index, default if given is None else given))
            if all(abs(number) < 2**63 for number in numbers):
                return object.__setattr__(self, field, numbers)
        except TypeError:
            pass
        raise Error(f"the {field} of {self.name} must be a list of whole numbers, not {given!r}")


def slots_of(tensor: DTensor, name: str) -> Iterator[Slot]:
    """Yields this rank's slices of a DTensor. A packed weight (gate_up_proj) has several."""
    local = tensor._local_tensor.detach()
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in tensor.shape]
    for _, position, dim, packs, parts in splits_of(tensor, name):
        cuts[dim].append((packs, parts, position))
    runs = [
        _runs(held_slices(size, tuple(each))) for size, each in zip(tensor.shape, cuts, strict=True)
    ]
    if [sum(length for _, _, length in each) for each in runs] != list(local.shape):
        raise Error(
            f"this rank holds {list(local.shape)} of {name} {list(tensor.shape)}, which is not "
            f"what {tensor.placements} gives it"
        )
    for box in itertools.product(*runs):
        part = local[tuple(slice(at, at + length) for at, _, length in box)]
        yield Slot(name, part, shape=tensor.shape, offsets=[offset for _, offset, _ in box])


def _runs(held: list[slice]) -> list[tuple[int, int, int]]:
    """Returns (local start, global start, length) for each run of the indices that a rank holds."""
    starts = itertools.accumulate((run.stop - run.start for run in held), initial=0)
    return [(at, run.start, run.stop - run.start) for at, run in zip(starts, held, strict=False)]
