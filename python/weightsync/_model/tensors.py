"""torch tensors as the C++ core sees them: an address, a dtype, a shape and strides."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from weightsync._errors import Error
from weightsync._native import Role, TensorView

# Globals are faster to read than an enum's members, which shows in loops over all tensors.
PARAMETER, BUFFER, UNKNOWN, ADAPTER = Role.PARAMETER, Role.BUFFER, Role.UNKNOWN, Role.ADAPTER

DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
} | {  # these need torch 2.7 and 2.8
    name: getattr(torch, attribute)
    for name, attribute in (("F8_E8M0", "float8_e8m0fnu"), ("F4", "float4_e2m1fn_x2"))
    if hasattr(torch, attribute)
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
CASTABLE = ("F32", "BF16", "F16")
PLAIN = (torch.Tensor, torch.nn.Parameter)


class Shard(NamedTuple):
    """This rank's part of a tensor.

    trainer_side/model/sharding.h explains `axis` to `splits`, under `Sharding` and `Split`.
    """

    local: torch.Tensor
    shape: Sequence[int]
    identity: Hashable  # tied tensors share it
    axis: Hashable = None  # identifies the process group or mesh dimension
    position: int = 0
    offset: int = 0
    chunk: int = 0
    splits: tuple["Split", ...] = ()
    is_trained: bool = False  # whether the parameter requires a gradient
    # Replaces `axis` to `splits`: where the shard begins as a flat range, or as a box.
    start: int | tuple[int, ...] | None = None


class Split(NamedTuple):
    axis: Hashable
    position: int
    dim: int
    packs: int
    parts: int


def view_of(tensor: torch.Tensor, name: str) -> TensorView:
    """Returns the tensor's TensorView. Refuses a tensor whose memory is not simply its values."""
    if type(tensor) not in PLAIN:
        raise Error(f"{name} is a {type(tensor).__name__}, which weightsync cannot read")
    dtype = NAMES.get(tensor.dtype)
    if dtype is None:
        raise Error(f"{name} has the dtype {tensor.dtype}, which weightsync does not support")
    is_conjugated = dtype == "C64" and tensor.is_conj()
    if tensor.layout is not torch.strided or tensor.is_neg() or is_conjugated:
        raise Error(f"{name} is sparse, or a negated or conjugated view; make it a dense tensor")
    is_cpu = tensor.is_cpu
    if not (is_cpu or tensor.is_cuda):
        raise Error(f"{name} is on the {tensor.device.type} device, which weightsync cannot read")
    address = tensor.data_ptr()
    if not address and hasattr(tensor, "ds_id"):
        raise Error(f"{name} is partitioned by ZeRO-3, and weightsync needs it whole here")
    if not address and tensor.numel():
        raise Error(f"{name} has no memory: its storage was freed")
    device = -1 if is_cpu else tensor.get_device()
    return TensorView(address, dtype, tensor.shape, tensor.stride(), device)


def without_float8_wrapper(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the master weight, which torchao's float8 training wraps for FSDP's FP8 gathers."""
    if type(tensor) in PLAIN or not type(tensor).__module__.startswith("torchao.float8"):
        return tensor
    return getattr(tensor, "_tensor", tensor)


def constant(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Marks a tensor of weightsync's own, which is outside the model and never changes or moves."""
    tensor = values.to(device)
    vars(tensor)["_is_weightsync_constant"] = True
    return tensor


def is_constant(tensor: object) -> bool:
    return hasattr(tensor, "_is_weightsync_constant")


def stream_of(device: int) -> int:
    """Returns this thread's current CUDA stream. As in a TensorView, device -1 is the CPU."""
    return 0 if device < 0 else torch.cuda.current_stream(device).cuda_stream


def torch_device(device: int) -> torch.device:
    return torch.device("cpu") if device < 0 else torch.device("cuda", device)


def identity_of(tensor: torch.Tensor, view: TensorView) -> Hashable:
    """Returns a key that is equal for tied tensors, even if they are different objects."""
    return view.key() or id(tensor)
