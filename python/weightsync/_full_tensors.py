from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist

from weightsync import _native
from weightsync._adapters import Choice, checked_choice
from weightsync._describe import Description, Model
from weightsync._errors import seconds
from weightsync._fp8 import DType, encoding_of
from weightsync._group import group_for
from weightsync._names import Naming, Renames, Skips
from weightsync._own_wrappers import Wrapper
from weightsync._tensors import DTYPES, stream_of, torch_device

_BUCKET_BYTES = 16 << 20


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
    """Yields each tensor whole, with LoRA merged, as a checkpoint has it, in layer order.

    Every rank of `group` must run it to the end, and leave the model unchanged meanwhile. The
    tensors are on the model's device, and the caller's to keep. Tied names get one tensor, one
    after the other.
    """
    timeout = seconds("timeout", timeout)
    description = Description(model, checked_choice(adapter), Naming(rename, skip, wrappers))
    gathering = _native.FullTensors(
        group=group_for(group, timeout),
        describe=description,
        dtype=encoding_of(dtype),
    )
    return _fill(gathering, description, timeout)


def _fill(
    gathering: _native.FullTensors, description: Description, timeout: float
) -> Iterator[tuple[str, torch.Tensor]]:
    first, device = 0, torch_device(description.device)
    manifest = gathering.manifest()
    for end in gathering.buckets(_BUCKET_BYTES):
        bucket = manifest[first:end]
        tensors = [torch.empty(s, dtype=DTYPES[dtype], device=device) for _, s, dtype, _ in bucket]
        addresses = [tensor.data_ptr() for tensor in tensors]
        gathering.fill(first, addresses, stream_of(description.device), timeout)
        first = end
        tensors.reverse()
        for names, *_ in bucket:
            for name in names:
                yield name, tensors[-1]
            del tensors[-1]
