import math
from collections.abc import Iterator

import torch
import torch.distributed as dist

from weightsync import _native
from weightsync._adapters import Choice, checked_choice
from weightsync._describe import Description, Model
from weightsync._errors import seconds
from weightsync._group import group_for
from weightsync._tensors import DTYPES, Info, cast_target, stream_of, torch_device

_BUCKET_BYTES = 16 << 20


def full_tensors(
    model: Model,
    *,
    adapter: Choice = None,
    dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: float = 60,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each tensor whole, with LoRA merged, under its clean name, in layer order.

    Every rank of `group` must run it to the end, and leave the model unchanged meanwhile. The
    tensors are on the model's device, and the caller's to keep. Tied names get one tensor, one
    after the other.
    """
    timeout = seconds("timeout", timeout)
    description = Description(model, checked_choice(adapter))
    gathering = _native.FullTensors(
        group=group_for(group, timeout),
        describe=description,
        dtype=cast_target(dtype),
    )
    return _fill(gathering, description, timeout)


def _fill(
    gathering: _native.FullTensors, description: Description, timeout: float
) -> Iterator[tuple[str, torch.Tensor]]:
    first, device = 0, torch_device(description.device)
    for bucket in _buckets(gathering.manifest()):
        tensors = [torch.empty(s, dtype=DTYPES[dtype], device=device) for _, s, dtype, _ in bucket]
        addresses = [tensor.data_ptr() for tensor in tensors]
        gathering.fill(first, addresses, stream_of(description.device), timeout)
        first += len(bucket)
        for names, *_ in bucket:
            for name in names:
                yield name, tensors[0]
            del tensors[0]


def _buckets(manifest: list[Info]) -> Iterator[list[Info]]:
    bucket: list[Info] = []
    filled = 0
    for info in manifest:
        size = math.prod(info[1]) * DTYPES[info[2]].itemsize
        if bucket and filled + size > _BUCKET_BYTES:
            yield bucket
            bucket, filled = [], 0
        bucket.append(info)
        filled += size
    yield bucket
