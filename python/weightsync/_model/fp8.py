"""The dtype option, and how a config says that a checkpoint is in FP8."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from weightsync._errors import CheckpointError, Error
from weightsync._model.tensors import CASTABLE, NAMES
from weightsync._native import Encoding, TensorInfo


@dataclasses.dataclass(frozen=True)
class Fp8:
    """A `dtype` option: e4m3 for linear layers, with a scale per 128x128 block or per channel."""

    scales: Literal["block", "channel"] = "block"

    def __post_init__(self) -> None:
        if self.scales not in ("block", "channel"):
            raise Error(f"FP8's scales must be 'block' or 'channel', not {self.scales!r}")


DType = torch.dtype | Fp8 | str | None


_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp8": "float8_e4m3fn"}


def encoding_of(dtype: DType) -> Encoding:
    """Checks and converts a `dtype` option. It may be a dtype's name, as in a config file."""
    if isinstance(dtype, str):
        name = dtype.lower().removeprefix("torch.")
        named = vars(torch).get(_SHORT_NAMES.get(name, name))
        dtype = None if name == "auto" else named if isinstance(named, torch.dtype) else dtype
    if isinstance(dtype, Fp8) or dtype is torch.float8_e4m3fn:
        return Encoding("F8_E4M3", dtype == Fp8("channel"))
    if dtype is None:
        return Encoding(None, False)
    if not isinstance(dtype, torch.dtype) or NAMES.get(dtype) not in CASTABLE:
        raise Error(
            "dtype must be torch.float32, torch.bfloat16 or torch.float16, the name of one, or a "
            f"weightsync.Fp8, not {dtype!r}"
        )
    return Encoding(NAMES[dtype], False)


def _warn_of_ragged_blocks(shapes: Mapping[str, Sequence[int]]) -> None:
    for name, shape in shapes.items():
        if any(size > 128 and size % 128 for size in shape[-2:]):
            return warnings.warn(
                f"weightsync: {name} is {list(shape)}, and with no GPU, transformers misreads FP8 "
                "blocks at such edges. To load the checkpoint there, give Checkpoints a dtype",
                RuntimeWarning,
                stacklevel=1,
            )


def config_for(
    manifest: list[TensorInfo], in_memory: dict[str, list[str]]
) -> dict[str, Any] | None:
    """Returns the `quantization_config` of an FP8 checkpoint, or None for any other.

    Unquantised layers are listed under two names, as vLLM looks for their stored names and
    transformers for their names in memory.
    """
    infos = {name: info for info in manifest for name in info.names}
    coded = {name: info.shape for name, info in infos.items() if info.dtype == "F8_E4M3"}
    of_blocks = any(f"{name}_scale_inv" in infos for name in coded)
    if not (of_blocks or any(f"{name}_scale" in infos for name in coded)):
        return None
    dense = [
        each
        for name, info in infos.items()
        if len(info.shape) > 1 and name.removesuffix("_inv").removesuffix("_scale") not in coded
        for each in (name, *in_memory.get(name, ()))
        if each.endswith((".weight", "_proj"))
    ]
    plain = list(dict.fromkeys(name.rpartition(".")[0] for name in dense))
    if of_blocks:
        if name := next((name for name in infos if name.endswith(".scale")), None):
            raise CheckpointError(
                f"transformers would take {name} for the scales of FP8 blocks. Give Checkpoints "
                "another dtype"
            )
        _warn_of_ragged_blocks(coded)
        blocks = {"fmt": "e4m3", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
        return {"quant_method": "fp8", **blocks, "modules_to_not_convert": plain}
    floats = {"type": "float", "num_bits": 8, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": floats | {"strategy": "channel", "dynamic": False},
        "input_activations": floats | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": plain,
    }
