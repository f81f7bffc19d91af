"""Gathers a sharded model's tensors on every rank, one bucket at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist

from weightsync import _native
from weightsync._engine.loaders import under_each_name
from weightsync._errors import seconds
from weightsync._group import group_for
from weightsync._model.describe import Description, Model
from weightsync._model.fp8 import DType, encoding_of
from weightsync._model.hf_layout.names import Naming, Renames, Skips
from weightsync._model.peft.adapters import Choice, checked_choice
from weightsync._model.tensors import DTYPES, stream_of, torch_device
from weightsync._model.user_wrappers import Wrapper

BUCKET_BYTES = 16 << 20


def full_tensors(
    model: Model,
    *,
    adapter: Choice = None,
    rename: Renames = (),
    skip: Skips = (),
    wrappers: Iterable[Wrapper] = (),
    dtype: DType = None,
    group: dist.ProcessGroup | None = None,
    timeout: float = 60,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each full tensor in layer order, with LoRA merged, as a checkpoint would store it.

    Every rank of `group` must iterate to the end, and leave the model unchanged meanwhile. The
    tensors are on the model's device, and the caller may keep them. Tied names are yielded one
    after the other, with the same tensor.
    """
    timeout = seconds("timeout", timeout)
    description = Description(model, checked_choice(adapter), Naming(rename, skip, wrappers))
    gathering = _native.full_tensors(
        group=group_for(group, timeout), describe=description, dtype=encoding_of(dtype)
    )

    def fill(first: int, addresses: list[int]) -> None:
        gathering.fill(first, addresses, stream_of(description.device), timeout)

    ends = gathering.buckets(BUCKET_BYTES)
    return in_buckets(gathering.manifest(), ends, description.device, fill)


def in_buckets(
    manifest: list[_native.TensorInfo],
    ends: list[int],
    device: int,
    fill: Callable[[int, list[int]], None],
) -> Iterator[tuple[str, torch.Tensor]]:
    """Allocates, fills and yields one bucket at a time. `ends` are indices into the manifest."""
    target_device = torch_device(device)
    for first, end in itertools.pairwise([0, *ends]):
        bucket = manifest[first:end]
        tensors = [
            torch.empty(i.shape, dtype=DTYPES[i.dtype], device=target_device) for i in bucket
        ]
        fill(first, [tensor.data_ptr() for tensor in tensors])
        yield from under_each_name(bucket, tensors)
