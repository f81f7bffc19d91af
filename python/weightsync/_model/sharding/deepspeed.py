"""DeepSpeed's ZeRO-3, which leaves each parameter empty, and keeps its partition in `ds_tensor`.

ZeRO-3 marks parameters and not module classes, so any module may be its unit. With ZeRO-1 and 2,
every rank has the whole parameters.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from weightsync._errors import Error
from weightsync._model.sharding import OptimizerParameters, PlacedShard
from weightsync._model.tensors import Shard

LISTS_ONLY_GATHERED = True  # PEFT can merge only into a gathered copy


def is_imported() -> bool:
    return "deepspeed" in sys.modules


def has_partitioned() -> bool:
    """Whether ZeRO-3 has been used in this process. TRL imports DeepSpeed in any case."""
    module = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    return module is not None and module.Init.param_id > 0


def partition_of(parameter: Any) -> torch.Tensor | None:
    return parameter.__dict__.get("ds_tensor")  # type: ignore[no-any-return]


def shard_of(parameter: Any, name: str) -> Shard:
    partition = parameter.ds_tensor
    if partition.status.name != "AVAILABLE" or getattr(partition, "final_location", None) == "nvme":
        raise Error(
            f"DeepSpeed keeps {name} on NVMe, where weightsync cannot read it. Offload the "
            "parameters to the CPU instead"
        )
    if hasattr(partition, "ds_quant_scale"):
        raise Error(
            f"DeepSpeed has quantised {name}, and weightsync cannot read that format. Turn off "
            "zero_quantized_nontrainable_weights"
        )
    if getattr(getattr(parameter, "_z3_optimizer", None), "zenflow", False):
        raise Error(
            f"ZenFlow keeps {name} transposed under ZeRO-3, and weightsync cannot read that "
            "layout. Turn ZenFlow off, or use it with ZeRO-2"
        )
    group, chunk = parameter.ds_process_group, partition.ds_numel
    position = dist.get_rank(group)
    count = min(max(parameter.ds_numel - position * chunk, 0), chunk)
    local = partition if count == chunk else partition[:count]  # the last ranks have padding
    shape, is_trained = parameter.ds_shape, parameter.requires_grad
    return Shard(local, shape, id(parameter), id(group), position, 0, chunk, (), is_trained)


def read_from_a_dict(tensor: torch.Tensor, name: str) -> Shard | torch.Tensor:
    if not has_partitioned():
        return tensor
    if partition_of(tensor) is not None:
        return shard_of(tensor, name)
    if tensor.shape == (0,):
        raise Error(f"{name} is empty, as in a state dict under ZeRO-3. Pass the engine instead")
    return tensor


def _partitioned(unit: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str, Any]]:
    for path, module in unit.named_modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and partition_of(parameter) is not None:
                yield f"{path}.{name}".lstrip("."), module, name, parameter


def shards_of(unit: Any, may_gather: bool) -> list[PlacedShard]:
    return [(module, name, shard_of(each, path)) for path, module, name, each in _partitioned(unit)]


def layout_of(unit: Any) -> object:
    """fingerprints.py records each parameter's partition, so the unit has nothing to add."""
    return None


def optimizer_parameters(unit: Any, shards: Sequence[Any]) -> OptimizerParameters:
    return {shard.identity: (shard.identity, None) for *_, shard in shards}


def reshard(unit: Any) -> None:
    """Frees the small parameters that ZeRO-3 keeps gathered, and ZeRO++'s second partitions."""
    parameters = [parameter for *_, parameter in _partitioned(unit)]
    for optimizer in filter(None, {getattr(each, "_z3_optimizer", None) for each in parameters}):
        optimizer.checkpoint_event_prologue()
    for parameter in parameters:
        if parameter.ds_status.name == "AVAILABLE":
            parameter.partition()
        parameter.ds_secondary_tensor = None
