"""Finds each parameter's shard within an FSDP1 unit's flat parameter."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from weightsync._errors import Error
from weightsync._model.sharding import GatheredShards, OptimizerParameters, PlacedShard
from weightsync._model.tensors import Shard

LISTS_ONLY_GATHERED = False


def shards_of(unit: Any, may_gather: bool) -> Sequence[PlacedShard]:
    """Returns the shards of the unit's own parameters, without those of nested units.

    If FSDP's internals cannot be read and `may_gather` is set, it gathers the unit, and returns
    copies.
    """
    if unit.training_state.name == "SUMMON_FULL_PARAMS":
        raise Error("weightsync reads the shards themselves. Call it outside summon_full_params")
    if unit._handle and any(getattr(unit._handle.flat_param, "_param_extensions", ())):
        raise Error("weightsync cannot read FSDP1 on top of tensor parallelism. Use fully_shard")
    try:
        return _read_flat_parameter(unit._handle)
    except (AttributeError, TypeError, ValueError, LookupError) as error:
        if not may_gather:
            raise Error(f"weightsync cannot read this FSDP unit's shards: {error}") from error
        warnings.warn(
            f"weightsync cannot read this FSDP unit's shards ({error}), so it gathers the unit "
            "instead. The result is the same, but slower",
            RuntimeWarning,
            stacklevel=1,
        )
        return _gather(unit)


def layout_of(unit: Any) -> object:
    handle = unit._handle
    if not handle:
        return unit.training_state.name
    flat = handle.flat_param
    return (
        unit.training_state.name,
        (flat, getattr(flat, "_local_shard", None), flat.requires_grad),
        (handle._use_orig_params, handle._skipped_use_sharded_views, handle.uses_sharded_strategy),
        (id(handle), id(handle.process_group), handle.rank, flat._numels_with_padding),
        [original.requires_grad for original in flat._params or ()],
    )


def optimizer_parameters(unit: Any, shards: Sequence[Any]) -> OptimizerParameters:
    """The optimizer steps the flat parameter, or with use_orig_params the original ones."""
    if not unit._handle:
        return {}
    flat = unit._handle.flat_param
    if flat._params is None:
        return {
            shard.identity: (id(flat), max(shard.offset - shard.position * shard.chunk, 0))
            for *_, shard in shards
        }
    # Tied parameters come last in `shards`, and have no entry of their own in `_params`.
    pairs = zip(shards, flat._params, strict=False)
    return {shard.identity: (id(original), None) for (*_, shard), original in pairs}


def reshard(unit: Any) -> None:
    handle = unit._handle
    has_run = handle and hasattr(handle.flat_param, "_full_param_padded")
    if has_run and not handle.needs_unshard():
        handle.reshard(True)
        handle.post_reshard()


def _read_flat_parameter(handle: Any) -> Sequence[PlacedShard]:
    if handle is None:
        return []
    flat = handle.flat_param
    if not all(getattr(flat, "_contiguities", ())):
        raise ValueError("a parameter is not contiguous")
    # After a forward pass, `flat.data` may be the gathered copy, in low precision.
    shard = getattr(flat, "_local_shard", flat).detach()
    chunk = flat._sharded_size.numel() if handle.uses_sharded_strategy else 0
    start = chunk * handle.rank
    # Prefer the modules' own views: if one has been replaced, FSDP writes it back to the flat
    # parameter at the next forward pass.
    has_views = (
        handle._use_orig_params
        and flat.data_ptr() == shard.data_ptr()
        and not handle._skipped_use_sharded_views
    )
    offsets, end = [], 0
    for count, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
        if not is_padding:
            offsets.append(end)
        end += count

    axis, position, size = id(handle.process_group), handle.rank, shard.numel()
    placed = []
    originals = flat._params or [flat] * len(offsets)
    for (name, module, _), shape, offset, reported, original in zip(
        flat._param_infos, flat._shapes, offsets, flat._shard_param_infos, originals, strict=True
    ):
        begin = min(max(offset - start, 0), size)
        count = min(max(offset + shape.numel() - start, 0), size) - begin
        if count and (reported.offset_in_shard, reported.numel_in_shard) != (begin, count):
            # Other ranks may not see this mismatch, so this rank cannot fall back to a gather.
            raise Error(f"FSDP has laid out {name} in a way that weightsync does not know")
        local = module._parameters.get(name) if has_views else None
        if local is None:
            local = shard[begin : begin + count]
        local_shard = Shard(
            local,
            shape,
            (id(flat), offset),
            axis,
            position,
            offset,
            chunk,
            (),
            original.requires_grad,
        )
        placed.append((module, name, local_shard))
    if flat._shared_param_infos:
        first = {(id(module), name): local_shard for module, name, local_shard in placed}
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            placed.append((module, name, first[id(first_module), first_name]))
    return placed


def own_modules(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """Yields the modules outside nested units, each with the prefix of its tensors' names."""
    if not isinstance(module, FullyShardedDataParallel):
        yield prefix, module
        for name, child in module.named_children():
            yield from own_modules(child, f"{prefix}{name}.")


def _gather(unit: Any) -> Sequence[PlacedShard]:
    """Reads the unit through FSDP's public interface. Each rank keeps a copy of only its shard."""
    group = unit.process_group
    shards: dict[int, Shard] = {}
    placed = GatheredShards()
    # Summoning a nested unit before the root has started up would make FSDP take it for the root.
    unit.check_is_root()
    with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False):
        for _, module in own_modules(unit.module):
            for name, whole in module._parameters.items():
                if whole is None or name == "_flat_param":
                    continue
                if id(whole) not in shards:
                    chunk = -(-whole.numel() // group.size())
                    start = chunk * group.rank()
                    local = whole.detach().reshape(-1)[start : start + chunk].clone()
                    identity = (id(unit), len(shards))
                    shards[id(whole)] = Shard(
                        local,
                        whole.shape,
                        identity,
                        id(group),
                        group.rank(),
                        0,
                        chunk,
                        (),
                        whole.requires_grad,
                    )
                placed.append((module, name, shards[id(whole)]))
    return placed
