"""Tensors with no values, which know where each of their elements came from."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from weightsync._model.hf_layout.parts import Part, aligned, between, strides_of, whole

aten = torch.ops.aten


class Traced(torch.Tensor):
    """A tensor that supports only operations that move elements. Others raise an error."""

    parts: list[Part]

    def __new__(cls, shape: Sequence[int], parts: Iterable[Part]) -> "Traced":
        tensor: Traced = torch.Tensor._make_wrapper_subclass(cls, list(shape))
        tensor.parts = list(parts)
        return tensor

    @classmethod
    def of(cls, name: str, shape: Sequence[int]) -> "Traced":
        return cls(shape, [whole(name, shape)])

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.overloadpacket not in _OPERATIONS:
            raise NotImplementedError(f"it takes {func}, which does not only move elements")
        return _OPERATIONS[func.overloadpacket](*args)


def _view(x: Traced, shape: Sequence[int]) -> Traced:
    known = math.prod(size for size in shape if size != -1)
    return Traced([x.numel() // known if size == -1 else size for size in shape], x.parts)


def _shape_of(func: Any) -> Callable[..., Traced]:
    return lambda x, *args: _view(x, func(torch.empty(x.shape, device="meta"), *args).shape)


def _permute(x: Traced, dims: Sequence[int]) -> Traced:
    order = [dim % x.ndim for dim in dims]
    shape = [x.shape[dim] for dim in order]
    strides = [strides_of(shape)[order.index(dim)] for dim in range(x.ndim)]
    return Traced(shape, (each.placed(strides, 0) for each in aligned(x.parts, x.shape)))


def _transpose(x: Traced, one: int = 0, other: int = -1) -> Traced:
    dims = list(range(x.ndim))
    dims[one], dims[other] = dims[other], dims[one]
    return _permute(x, dims)


def _slice(
    x: Traced, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Traced:
    dim, shape = dim % x.ndim, list(x.shape)
    indices = range(shape[dim])[start:end:step]
    if step > 1:
        return _cat([_slice(x, dim, at, at + 1) for at in indices], dim)
    shape[dim] = len(indices)
    strides = strides_of(shape)
    within = between(x.parts, x.shape, dim, indices.start, indices.stop) if indices else ()
    return Traced(shape, (each.placed(strides, -indices.start * strides[dim]) for each in within))


def _select(x: Traced, dim: int, index: int) -> Traced:
    dim, index = dim % x.ndim, index % x.shape[dim]
    return _view(_slice(x, dim, index, index + 1), (*x.shape[:dim], *x.shape[dim + 1 :]))


def _split(x: Traced, sizes: int | Sequence[int], dim: int = 0) -> list[Traced]:
    if isinstance(sizes, int):
        sizes = [sizes] * -(-x.shape[dim] // sizes)
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [_slice(x, dim, start, end) for start, end in ends]


def _cat(xs: Sequence[Traced], dim: int = 0) -> Traced:
    shape = list(xs[0].shape)
    shape[dim] = sum(x.shape[dim] for x in xs)
    strides, parts, at = strides_of(shape), [], 0
    for x in xs:
        parts += [each.placed(strides, at * strides[dim]) for each in aligned(x.parts, x.shape)]
        at += x.shape[dim]
    return Traced(shape, parts)


def _index(x: Traced, indices: Sequence[torch.Tensor | None]) -> Traced:
    *before, last = indices
    if last is None or last.ndim != 1 or any(each is not None for each in before):
        raise NotImplementedError("it indexes several dimensions at once")
    ats = [at % x.shape[len(before)] for at in last.tolist()]
    return _cat([_slice(x, len(before), at, at + 1) for at in ats], len(before))


_unsqueeze = _shape_of(aten.unsqueeze)
_OPERATIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.alias, aten.clone, aten.detach), lambda x: _view(x, x.shape)),
    **dict.fromkeys((aten.view, aten._unsafe_view), _view),
    **dict.fromkeys((aten.split, aten.split_with_sizes), _split),
    **dict.fromkeys((aten.t, aten.transpose), _transpose),
    aten.squeeze: _shape_of(aten.squeeze),
    aten.unsqueeze: _unsqueeze,
    aten.permute: _permute,
    aten.slice: _slice,
    aten.select: _select,
    aten.unbind: lambda x, dim=0: [_select(x, dim, at) for at in range(x.shape[dim])],
    aten.cat: _cat,
    aten.stack: lambda xs, dim=0: _cat([_unsqueeze(x, dim) for x in xs], dim),
    aten.index: _index,
}
