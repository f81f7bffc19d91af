"""Saves and restores an optimizer's state by parameter name, so that it fits any wrapping.

The state is read directly from `state` and `param_groups`. torch's own functions for this step an
optimizer that has not stepped yet, gather FSDP1's shards, and cast the state to its parameter's
dtype.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor import Shard as ShardPlacement

from weightsync._checkpoints.state import low_bit
from weightsync._checkpoints.state.holdings import ParameterPart
from weightsync._checkpoints.state.master_copies import MasterCopies
from weightsync._checkpoints.state.places import ShardPlace, place_of
from weightsync._checkpoints.state.stored import CheckpointReader
from weightsync._checkpoints.state.values import Encoder
from weightsync._errors import CheckpointError, Mismatch
from weightsync._model.module_kinds import derives

NamedShard = tuple[str, ShardPlace, torch.Tensor]
Members = Mapping[int, list[ParameterPart]]
_LISTS = ("params", "param_names")
_MASTER = "master_weights"  # the key under which a master copy is stored, like a moment


class Unwrapped(NamedTuple):
    """An optimizer without its wrappers."""

    inner: Any  # has this rank's state
    groups: list[tuple[dict[str, Any], list[Any]]]  # each group of all ranks, and its parameters
    own: set[int]  # the ids of the parameters that this rank steps
    members: Members
    master_copies: MasterCopies | None = None


def unwrapped(path: str, optimizer: Any, members: Members) -> Unwrapped:
    if isinstance(optimizer, MasterCopies):
        return _with_master_copies(path, optimizer, members)
    while isinstance(vars(optimizer).get("optimizer"), torch.optim.Optimizer) and derives(
        type(optimizer), "accelerate.optimizer", "AcceleratedOptimizer"
    ):
        optimizer = optimizer.optimizer
    optimizer = vars(optimizer).get("_optimizer", optimizer)  # Fabric's wrapper
    is_zero = derives(type(optimizer), "torch.distributed.optim", "ZeroRedundancyOptimizer")
    inner = optimizer.optim if is_zero else optimizer
    groups = [(group, group["params"]) for group in optimizer.param_groups]
    own = {id(each) for group in inner.param_groups for each in group["params"]}
    if not own and inner.state:
        raise CheckpointError(
            f"state[{path!r}] has state and no parameters, as inside ZeRO-3. Pass DeepSpeed's own "
            "optimizer"
        )
    return Unwrapped(inner, groups, own, members)


def _with_master_copies(path: str, copies: MasterCopies, members: Members) -> Unwrapped:
    """The master tensors count as flat parameters, whose members are the model's parameters."""
    copies.require_savable()
    groups, flat = [], {}
    for group, masters in zip(copies.inner.param_groups, copies.groups(), strict=True):
        groups.append((group, [master for master, _ in masters]))
        for master, parts in masters:
            flat[id(master)] = [
                ParameterPart(_members_of(parameter, members, path)[0].name, shard, begin)
                for parameter, shard, begin in parts
            ]
    return Unwrapped(copies.inner, groups, set(flat), flat, copies)


def _members_of(parameter: Any, members: Members, path: str) -> list[ParameterPart]:
    if id(parameter) not in members:
        raise CheckpointError(
            f"state[{path!r}] has a parameter of shape {list(parameter.shape)} that is neither in "
            "the model nor in state. Add its module to state, or make the optimizer after wrapping "
            "the model"
        )
    return members[id(parameter)]


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _part(tensor: torch.Tensor, member: ParameterPart) -> torch.Tensor:
    if member.begin is None:
        return _local(tensor).detach()
    return tensor.detach().view(-1)[member.begin : member.begin + member.shard.local.numel()]


def _shape_of(parameter: Any, own: list[ParameterPart]) -> torch.Size:
    """Returns the shape of a parameter's optimizer state.

    `parameter.shape` will not do for FSDP1, which shows gathered shapes after a forward pass.
    """
    if isinstance(parameter, DTensor):
        return parameter.shape
    if own[0].begin is None:
        return own[0].shard.local.shape
    return torch.Size(getattr(parameter, "_sharded_size", parameter.shape))


def _is_per_element(value: Any, parameter: Any, own: list[ParameterPart]) -> bool:
    """Whether `value` is a tensor with the same shape and sharding as the parameter."""
    return (
        isinstance(value, torch.Tensor)
        and value.dim() > 0
        and value.shape == _shape_of(parameter, own)
        and getattr(value, "placements", None) == getattr(parameter, "placements", None)
    )


def _extras_of(optimizer: Any) -> dict[Any, Any]:
    """Returns what a subclass adds to the standard state dict.

    For an optimizer that wraps others, and so has no state of its own, this is the whole dict.
    """
    if type(optimizer).state_dict is torch.optim.Optimizer.state_dict:
        return {}
    whole = dict(optimizer.state_dict())
    if len(whole.get("state", ())) <= len(optimizer.state) and "state" in whole:
        del whole["state"]
        whole.pop("param_groups", None)
    return whole


def describe(
    path: str, optimizer: Any, members: Members, encode: Encoder, shards: list[NamedShard]
) -> dict[str, Any]:
    """Returns the optimizer's entry for rank-N.json, and adds per-element state to `shards`."""
    inner, all_groups, _, members, copies = unwrapped(path, optimizer, members)
    groups = []
    states: dict[str, Any] = {}
    for group, parameters in all_groups:
        names = []
        for parameter in parameters:
            own = _members_of(parameter, members, path)
            names += [member.name for member in own]
            # A master copy in the model's own precision equals the model.
            for member in own if copies and parameter.dtype != own[0].shard.local.dtype else ():
                name = f"{path}:{member.name}:{_MASTER}"
                shards.append((name, place_of(member.shard), _part(parameter, member)))
            if inner.state.get(parameter):
                entry = dict(_describe_state(path, inner, parameter, own, encode, shards))
                states |= {member.name: entry for member in own}
        settings = {key: value for key, value in group.items() if key not in _LISTS}
        groups.append({"params": names, "settings": encode(settings, path)})
    common = {key: value for key, value in inner.state.items() if not torch.is_tensor(key)}
    return {
        "class": type(inner).__name__,
        "groups": groups,
        "state": states,
        "common": encode(common, path),
        "extras": encode(_extras_of(inner), path),
    } | ({"loss_scale": encode(copies.loss_scale(), path)} if copies else {})


def _describe_state(
    path: str,
    optimizer: Any,
    parameter: Any,
    own: list[ParameterPart],
    encode: Encoder,
    shards: list[NamedShard],
) -> Iterator[tuple[str, Any]]:
    places = [place_of(member.shard) for member in own]
    for key, value in optimizer.state[parameter].items():
        is_per_element = _is_per_element(value, parameter, own)
        if is_per_element and low_bit.is_low_bit(optimizer):
            yield key, low_bit.describe(f"{path}:{own[0].name}:{key}", value, places, shards)
            continue
        if is_per_element:
            for member, place in zip(own, places, strict=True):
                shards.append((f"{path}:{member.name}:{key}", place, _part(value, member)))
            yield key, {"pieces": "host" if value.is_cpu and not parameter.is_cpu else "beside"}
            continue
        before = len(encode.tensors)
        is_dtensor = isinstance(value, DTensor)
        entry = {"value": encode(_local(value) if is_dtensor else value, f"{key} in {path}")}
        if is_dtensor:
            entry["spread"] = [list(value.shape), list(map(_text_of, value.placements))]
        if is_dtensor or len(encode.tensors) > before:
            entry["only_for"] = places
        yield key, entry


def _text_of(placement: Any) -> int | str | None:
    if type(placement) not in (ShardPlacement, Replicate, Partial):
        raise CheckpointError(f"optimizer state that is placed as {placement} cannot be saved")
    return getattr(placement, "dim", getattr(placement, "reduce_op", None))


def _placement_from(text: Any) -> Any:
    if text is None:
        return Replicate()
    return Partial(text) if isinstance(text, str) else ShardPlacement(text)


class OptimizerRestorer:
    """Restores one optimizer in two steps.

    The constructor checks the saved state and requests its tensors. After they are loaded, `commit`
    gives the state to the optimizer.
    """

    def __init__(
        self,
        path: str,
        optimizer: Any,
        members: Members,
        stored: CheckpointReader,
        complain: Callable[[str], None],
    ) -> None:
        self._path, self._stored = path, stored
        self._inner, all_groups, mine, members, self._copies = unwrapped(path, optimizer, members)
        self._groups: list[tuple[dict[str, Any], Any]] = []
        self._states: dict[Any, dict[str, Any]] = {}
        saved = [(r, d["optimizers"][path]) for r, d in stored.nearest() if path in d["optimizers"]]
        self._first, self._all = saved[0], [each["state"] for _, each in saved]
        if (kind := saved[0][1]["class"]) != type(self._inner).__name__:
            raise Mismatch(
                f"{path} is a {type(self._inner).__name__}, and was saved as a {kind}. Leave it "
                "out of state to begin it afresh"
            )
        if "state" in saved[0][1]["extras"] and not stored.has_same_ranks:
            raise Mismatch(f"{path} keeps its state in its own way, which fits only as many ranks")
        self._saved = {n: (r, s) for r, each in saved[::-1] for n, s in each["state"].items()}
        groups = {n: (r, g) for r, each in saved[::-1] for g in each["groups"] for n in g["params"]}
        self.unused = set(groups)
        if not self._copies and any(f"{path}:{n}:{_MASTER}" in stored.catalog for n in groups):
            complain(f"{path} was saved with DeepSpeed's master weights, and has no place for them")
        for group, parameters in all_groups:
            found = []
            for parameter in parameters:
                own = _members_of(parameter, members, path)
                names = [stored.ties.get(member.name, member.name) for member in own]
                self.unused -= set(names)
                if absent := [name for name in names if name not in groups]:
                    complain(f"{path} was saved without {absent[0]}")
                    continue
                found += [groups[name] for name in names]
                if id(parameter) in mine:
                    self._plan(parameter, own, names)
            if any(each["settings"] != found[0][1]["settings"] for _, each in found):
                complain(f"the parameter groups of {path} differ from those that were saved")
            elif found:
                self._groups.append((group, stored.decode(found[0][1]["settings"], found[0][0])))

    def _plan(self, parameter: Any, own: list[ParameterPart], names: list[str]) -> None:
        for name, member in zip(names, own, strict=True):
            master = f"{self._path}:{name}:{_MASTER}"
            if self._copies and master in self._stored.catalog:
                self._stored.request(master, _part(parameter, member), place_of(member.shard))
                self._copies.restored.add(member.shard.identity)
        state = self._states.setdefault(parameter, {})
        having = [name for name in names if name in self._saved]
        if not having or (_shape_of(parameter, own).numel() == 0 and own[0].shard.chunk):
            return
        rank, saved = self._saved[having[0]]
        for key, entry in saved.items():
            if "parts" in entry:
                state[key] = low_bit.MomentRestorer(
                    f"{key} of {names[0]} in {self._path}",
                    [place_of(member.shard) for member in own],
                    own[0].begin is not None,
                    [each[having[0]][key] for each in self._all if having[0] in each],
                    self._stored,
                )
                continue
            if "pieces" in entry:
                state[key] = self._plan_shards(parameter, own, names, key, entry["pieces"])
                continue
            places = json.loads(json.dumps([place_of(member.shard) for member in own]))
            if entry.get("only_for", places) != places:
                raise Mismatch(
                    f"{key} of {names[0]} in {self._path} fits only the ranks and the wrapping "
                    "that it was saved with, as it has no element for each of its parameter's"
                )
            state[key] = value = self._stored.decode(entry["value"], rank)
            if torch.is_tensor(value) and value.is_cuda:
                state[key] = value = value.to(parameter.device)
            if "spread" in entry:
                shape, placements = entry["spread"]
                state[key] = DTensor.from_local(
                    value,
                    parameter.device_mesh,
                    list(map(_placement_from, placements)),
                    shape=torch.Size(shape),
                    stride=torch.empty(shape, device="meta").stride(),
                )

    def _plan_shards(
        self, parameter: Any, own: list[ParameterPart], names: list[str], key: str, where: str
    ) -> torch.Tensor:
        stored = [f"{self._path}:{name}:{key}" for name in names]
        known = self._stored.catalog
        dtype = next(known[name].dtype for name in stored if name in known)
        value = self._inner.state.get(parameter, {}).get(key)
        if not (_is_per_element(value, parameter, own) and value.dtype == dtype):
            device = "cpu" if where == "host" else parameter.device
            if parameter.shape == _shape_of(parameter, own):
                value = torch.zeros_like(parameter, dtype=dtype, device=device)
            else:
                value = torch.zeros(_shape_of(parameter, own), dtype=dtype, device=device)
        for name, member in zip(stored, own, strict=True):
            if name in known:  # a part of a flat parameter may never have had a gradient
                self._stored.request(name, _part(value, member), place_of(member.shard))
        assert isinstance(value, torch.Tensor)
        return value

    def commit(self) -> None:
        rank, saved = self._first
        if self._copies:
            self._copies.set_loss_scale(self._stored.decode(saved.get("loss_scale", {}), rank))
        extras = self._stored.decode(saved["extras"], rank)
        if "state" in extras:
            self._inner.load_state_dict(extras)
            return
        if extras:
            groups = self._inner.param_groups
            self._inner.load_state_dict(self._inner.state_dict() | extras)
            self._inner.param_groups = groups
        for group, settings in self._groups:
            for key, value in settings.items():
                if torch.is_tensor(group.get(key)):
                    group[key].fill_(value)
                else:
                    group[key] = value
        self._inner.state.update(self._stored.decode(saved["common"], rank))
        for parameter, state in self._states.items():
            self._inner.state.pop(parameter, None)
            for key, value in state.items():
                if isinstance(value, low_bit.MomentRestorer):
                    state[key] = value.build(self._inner, parameter, key)
            if state:
                self._inner.state[parameter] = state
