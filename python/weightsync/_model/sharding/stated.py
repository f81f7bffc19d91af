"""The public `Shard`, by which any trainer states what it holds."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from weightsync import _native
from weightsync._errors import Error, Mismatch, require_utf8
from weightsync._model import tensors
from weightsync._model.tensors import PLAIN


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    """This rank's part of the tensor `name`, whose full shape is `shape`.

    The part is the box of `tensor`'s shape that begins at `offsets`, or else the range of the
    flattened tensor that begins at `flat_offset`. With neither, it is the whole tensor.
    """

    name: str
    tensor: torch.Tensor
    _: dataclasses.KW_ONLY
    shape: Sequence[int] | None = None
    offsets: Sequence[int] | None = None
    flat_offset: int | None = None

    def __post_init__(self) -> None:
        name, tensor = self.name, self.tensor
        if not isinstance(name, str) or type(tensor) not in PLAIN:
            raise Error(
                f"a Shard takes a name and a plain tensor, not {name!r} and a "
                f"{type(tensor).__name__}"
            )
        require_utf8("the name of a tensor", name)
        shape = _numbers(name, "shape", tensor.shape if self.shape is None else self.shape)
        object.__setattr__(self, "shape", shape)
        if self.offsets is not None and self.flat_offset is not None:
            raise Error(f"the shard of {name} has both offsets and a flat_offset")
        if self.flat_offset is not None:
            (first,) = _numbers(name, "flat_offset", [self.flat_offset])
            object.__setattr__(self, "flat_offset", first)
            if tensor.numel() and first + tensor.numel() > math.prod(shape):
                raise Mismatch(
                    f"a shard of {tensor.numel()} elements from element {first} falls outside "
                    f"{name} {list(shape)}. Leave out any padding"
                )
        elif self.offsets is not None:
            object.__setattr__(self, "offsets", offsets := _numbers(name, "offsets", self.offsets))
            _native.Sharding.of_box(name, shape, offsets, tensor.shape)
        elif tensor.shape != shape:
            raise Error(
                f"the shard {list(tensor.shape)} is only a part of {name} {list(shape)}. Say where "
                "it begins with offsets= or flat_offset="
            )


def _numbers(name: str, option: str, given: Any) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, given))
    except TypeError:
        numbers = (-1,)
    if not all(0 <= each < 2**48 for each in numbers) or math.prod(numbers) >= 2**60:
        raise Error(f"the shard of {name} cannot have the {option} {given!r}")
    return numbers


def is_a_list_of_shards(model: object) -> bool:
    return isinstance(model, list | tuple) and any(isinstance(each, Shard) for each in model)


def named_tensor(item: Any) -> tuple[str, Any]:
    """Returns a Shard's name and internal form. Any other item must be a name and a tensor."""
    if not isinstance(item, Shard):
        if not (isinstance(item, tuple | list) and len(item) == 2):
            raise Error(f"expected a Shard, or a name and a tensor, not a {type(item).__name__}")
        return item[0], item[1]
    assert item.shape is not None
    start = (item.flat_offset or 0) if item.offsets is None else tuple(item.offsets)
    identity = id(item.tensor), item.shape, start
    return item.name, tensors.Shard(
        item.tensor, item.shape, identity, is_trained=item.tensor.requires_grad, start=start
    )
