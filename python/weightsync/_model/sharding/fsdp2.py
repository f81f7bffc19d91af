"""FSDP2, whose parameters are DTensors. Its units are the modules given to `fully_shard`."""

from collections.abc import Iterator, Sequence
from typing import Any

from weightsync._model.sharding import OptimizerParameters, PlacedShard

LISTS_ONLY_GATHERED = True


def shards_of(unit: Any, may_gather: bool) -> list[PlacedShard]:
    return list(_hidden_shards(unit))


def layout_of(unit: Any) -> object:
    return [shard for _, _, shard in _hidden_shards(unit)]


def optimizer_parameters(unit: Any, shards: Sequence[PlacedShard]) -> OptimizerParameters:
    return {}


def reshard(unit: Any) -> None:
    unit.reshard()


def _hidden_shards(unit: Any) -> Iterator[PlacedShard]:
    """Yields the shards of parameters that are now unsharded, as after a forward pass."""
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    for group in [state._fsdp_param_group] if groups is None else groups:
        for parameter in group.fsdp_params if group else ():
            if parameter.sharded_state._name_ == "SHARDED":
                continue
            info = parameter._module_info
            yield info.module, info.param_name, parameter.sharded_param
            for module, name in zip(info.shared_modules, info.shared_param_names, strict=True):
                yield module, name, parameter.sharded_param
