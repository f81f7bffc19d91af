"""A model's tensors as the trainer has them: not merged, not cast, and with every adapter."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from weightsync._errors import CheckpointError
from weightsync._model.bitsandbytes import Quantised, weight_of
from weightsync._model.module_kinds import Kind, classify, is_pretrained, own_class
from weightsync._model.sharding import dtensor, fsdp1
from weightsync._model.tensors import NAMES, Shard, identity_of, view_of, without_float8_wrapper

# A PEFT layer's children that lead to its base.
_TO_THE_BASE = ("base_layer", "original_module")


class Held(NamedTuple):
    name: str  # with no wrapper's segments, and for the base's tensors none of PEFT's
    peft_name: str  # as in named_parameters() before the model is distributed
    shard: Shard
    is_buffer: bool = False
    is_adapter: bool = False
    tensor: torch.Tensor | None = None  # the model's own, if the shard is all of that


class Member(NamedTuple):
    """What an optimizer's parameter is. One of FSDP1's flat ones has several, each from `begin`."""

    name: str
    shard: Shard
    begin: int | None = None


class _Way(NamedTuple):
    name: str
    peft_name: str
    base_layers: str = ""  # passed since `name`
    is_adapter: bool = False


def shard_of(value: Any, name: str) -> Shard:
    if isinstance(value, Shard):
        return value
    if isinstance(value, DTensor):
        return dtensor.shard_of(value, name)
    local = without_float8_wrapper(value)
    identity = id(value) if value.is_meta else identity_of(local, view_of(local, name))
    return Shard(local.detach(), value.shape, identity, is_trained=value.requires_grad)


class Holdings:
    def __init__(self, model: Any, prefix: str = "") -> None:
        self.held: list[Held] = []
        self.passing: list[Held] = []  # buffers that no state dict has, such as RoPE's frequencies
        self.members: dict[int, list[Member]] = {}  # by the id of a parameter
        self.modules: list[tuple[str, Any]] = []  # with the prefix of its tensors' names
        self._sharded: dict[int, dict[str, Any]] = {}
        self._originals: dict[Any, tuple[int, int | None]] = {}  # by an FSDP1 piece's identity
        if isinstance(model, torch.nn.Module):
            self._visit(model, _Way(prefix, prefix))
            return
        if not (isinstance(model, Mapping) or callable(model)):
            raise CheckpointError(
                f"the model must be a module or a dict of tensors, not {type(model)}"
            )
        for name, tensor in model.items() if isinstance(model, Mapping) else model():
            self._add(_Way(prefix, prefix), name, tensor)

    def pretrained(self) -> Any:
        return next((module for _, module in self.modules if is_pretrained(module)), None)

    def trainable(self) -> Iterator[Held]:
        return (each for each in self.held if each.shard.is_trained and not each.is_buffer)

    def _add(self, way: _Way, name: str, value: Any, is_buffer: bool = False) -> None:
        shard = shard_of(value, way.name + name)
        own = None if isinstance(value, Shard | DTensor) else value
        held = Held(way.name + name, way.peft_name + name, shard, is_buffer, way.is_adapter, own)
        self.held.append(held)
        self._note_member(held.name, value, shard)

    def _note_member(self, name: str, value: Any, shard: Shard) -> None:
        parameter, begin = self._originals.get(shard.identity, (id(value), None))
        members = self.members.setdefault(parameter, [])
        if all(each.shard.identity != shard.identity for each in members):
            members.append(Member(name, shard, begin))

    def _add_quantised(self, way: _Way, layer: Any, value: Any) -> None:
        weight = weight_of(layer, value, f"{way.name}weight")
        if not isinstance(weight, Quantised):
            return self._add(way, "weight", weight if isinstance(value, Shard) else weight.local)
        for name, part in weight.as_stored("weight"):
            shard = part if isinstance(part, Shard) else Shard(part, part.shape, way.name + name)
            own = value if name == "weight" and not isinstance(value, Shard | DTensor) else None
            shard = shard._replace(is_trained=False)
            self.held.append(Held(way.name + name, way.peft_name + name, shard, tensor=own))
        self._note_member(f"{way.name}weight", value, weight.codes)

    def _note_unit(self, unit: Any, kind: Kind) -> None:
        if kind is not Kind.FSDP1:
            for owner, name, tensor in dtensor.hidden_shards(unit):
                self._sharded.setdefault(id(owner), {})[name] = tensor
            return
        flat = unit._handle.flat_param if unit._handle else None
        for i, (owner, name, piece) in enumerate(fsdp1.shards_of(unit, may_gather=False)):
            self._sharded.setdefault(id(owner), {})[name] = piece
            if flat is not None and flat._params is None:
                begin = max(piece.offset - piece.position * piece.chunk, 0)
                self._originals[piece.identity] = id(flat), begin
            elif flat is not None and i < len(flat._params):
                self._originals[piece.identity] = id(flat._params[i]), None

    def _visit(self, module: Any, way: _Way) -> None:
        kind, inner, is_fsdp2 = classify(module.__class__)
        if is_fsdp2 or kind is Kind.FSDP1:
            self._note_unit(module, kind)
        self.modules.append((way.name, module))
        sharded = self._sharded.get(id(module), {})
        others = {name: p for name, p in module._parameters.items() if name not in sharded}
        for name, value in (sharded | others).items():
            if kind is Kind.QUANTISED and name == "weight":
                self._add_quantised(way, module, value)
            elif value is not None and name != "_flat_param":
                if name in others and "_is_fsdp_managed_module" in module.__dict__:
                    self._require_unit(way.name + name, value)
                self._add(way, name, value)
        for name, value in module._buffers.items():
            if value is not None and name not in module._non_persistent_buffers_set:
                self._add(way, name, value, is_buffer=True)
            elif type(value) is torch.Tensor and value.dtype in NAMES and not value.is_sparse:
                shard = Shard(value.detach(), value.shape, way.name + name)
                self.passing.append(Held(way.name + name, "", shard, True, tensor=value))
        of_peft = kind not in (Kind.PLAIN, Kind.QUANTISED) and _is_of_peft(type(module))
        for name, child in module._modules.items():
            if child is None or (inner and name == "_original_module"):  # Fabric's second copy
                continue
            step = f"{name}."
            if name == inner:
                onward = way._replace(peft_name=way.peft_name + (step if of_peft else ""))
            elif of_peft and name in _TO_THE_BASE:
                onward = _Way(
                    way.name, way.peft_name + step, way.base_layers + step, way.is_adapter
                )
            else:
                within = way.name + (way.base_layers if of_peft else "") + step
                onward = _Way(within, way.peft_name + step, "", way.is_adapter or of_peft)
            self._visit(child, onward)

    def _require_unit(self, name: str, value: Any) -> None:
        units = (classify(module.__class__) for _, module in self.modules)
        if not isinstance(value, DTensor) and not any(u[2] or u[0] is Kind.FSDP1 for u in units):
            raise CheckpointError(
                f"{name} is managed by an FSDP unit outside the module that was given. Pass the "
                "module that FSDP or fully_shard returned"
            )

    def reshard(self) -> None:
        """FSDP keeps a gathered copy after a forward pass, which would hide what is loaded."""
        for _, module in self.modules:
            kind, _, is_fsdp2 = classify(module.__class__)
            if is_fsdp2:
                module.reshard()
            handle = module._handle if kind is Kind.FSDP1 else None
            has_run = handle and hasattr(handle.flat_param, "_full_param_padded")
            if handle and has_run and not handle.needs_unshard():
                handle.reshard(True)
                handle.post_reshard()


def _is_of_peft(cls: type) -> bool:
    return any(base.__module__.startswith("peft.") for base in own_class(cls).__mro__)
