"""A model's tensors as the trainer has them: not merged, not cast, and with every adapter."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from weightsync._errors import CheckpointError
from weightsync._model.bitsandbytes import Quantised, weight_of
from weightsync._model.frameworks import has_modules
from weightsync._model.frameworks.converted import Converted
from weightsync._model.module_kinds import (
    ModuleKind,
    classify,
    is_pretrained,
    own_class,
    root_framework,
)
from weightsync._model.sharding import (
    Framework,
    OptimizerParameters,
    deepspeed,
    dtensor,
    megatron,
    stated,
)
from weightsync._model.tensors import NAMES, Shard, identity_of, view_of, without_float8_wrapper

# A PEFT layer's children that lead to its base.
_TO_THE_BASE = ("base_layer", "original_module")


class RawTensor(NamedTuple):
    """One tensor of the model, and this rank's shard of it."""

    name: str  # without wrappers' segments, and for a base tensor without PEFT's
    peft_name: str  # as in named_parameters() before the model is distributed
    shard: Shard
    is_buffer: bool = False
    is_adapter: bool = False
    tensor: torch.Tensor | None = None  # the model's own tensor, if it is not sharded


class ParameterPart(NamedTuple):
    """A tensor in an optimizer's parameter. A flat parameter has several, each from `begin` on."""

    name: str
    shard: Shard
    begin: int | None = None


class _ModulePath(NamedTuple):
    """The prefixes of a module's tensors, in the two namings of `RawTensor`."""

    name: str
    peft_name: str
    base_layers: str = ""  # PEFT's segments that the walk has passed since the end of `name`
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
    """One pass over a model, which lists its tensors for resume state."""

    def __init__(self, model: Any, prefix: str = "") -> None:
        self.held: list[RawTensor] = []
        self.passing: list[RawTensor] = []  # buffers in no state dict, such as RoPE's frequencies
        self.members: dict[int, list[ParameterPart]] = {}  # by the id of a parameter
        self.modules: list[tuple[str, Any]] = []  # with the prefix of its tensors' names
        self._sharded: dict[int, dict[str, Any]] = {}
        self._optimizer_parameters: OptimizerParameters = {}
        self._units: list[tuple[Any, Framework]] = []
        path = _ModulePath(prefix, prefix)
        if has_modules(model):
            parts = model.parts if isinstance(model, Converted) else model
            for part in parts if isinstance(parts, list | tuple) else [parts]:
                if framework := root_framework():
                    self._note_unit(part, framework)
                self._visit(part, path)
            megatron.require_unsplit(module for _, module in self.modules)
            return
        if not (isinstance(model, Mapping) or callable(model) or stated.is_a_list_of_shards(model)):
            raise CheckpointError(
                "the model must be a module or a dict of tensors, or a list of Shards, "
                f"not {type(model)}"
            )
        items = (
            model.items() if isinstance(model, Mapping) else model() if callable(model) else model
        )
        for name, value in map(stated.named_tensor, items):
            stepped = value.local if isinstance(value, Shard) else value
            if not isinstance(value, Shard):
                value = deepspeed.read_from_a_dict(value, name)
            if isinstance(value, Shard):
                self._optimizer_parameters[value.identity] = id(stepped), None
            self._add(path, name, value)

    def pretrained(self) -> Any:
        return next((module for _, module in self.modules if is_pretrained(module)), None)

    def trainable(self) -> Iterator[RawTensor]:
        return (each for each in self.held if each.shard.is_trained and not each.is_buffer)

    def _add(self, path: _ModulePath, name: str, value: Any, is_buffer: bool = False) -> None:
        shard, peft_name = shard_of(value, path.name + name), path.peft_name + name
        own = None if isinstance(value, Shard | DTensor) else value
        held = RawTensor(path.name + name, peft_name, shard, is_buffer, path.is_adapter, own)
        self.held.append(held)
        self._note_member(held.name, value, shard)

    def _note_member(self, name: str, value: Any, shard: Shard) -> None:
        parameter, begin = self._optimizer_parameters.get(shard.identity, (id(value), None))
        members = self.members.setdefault(parameter, [])
        if all(each.shard.identity != shard.identity for each in members):
            members.append(ParameterPart(name, shard, begin))

    def _add_quantised(self, path: _ModulePath, layer: Any, value: Any) -> None:
        weight = weight_of(layer, value, f"{path.name}weight")
        if not isinstance(weight, Quantised):
            return self._add(path, "weight", weight if isinstance(value, Shard) else weight.local)
        for name, part in weight.as_stored("weight"):
            shard = part if isinstance(part, Shard) else Shard(part, part.shape, path.name + name)
            own = value if name == "weight" and not isinstance(value, Shard | DTensor) else None
            shard = shard._replace(is_trained=False)
            self.held.append(RawTensor(path.name + name, path.peft_name + name, shard, tensor=own))
        self._note_member(f"{path.name}weight", value, weight.codes)

    def _note_unit(self, unit: Any, framework: Framework) -> None:
        self._units.append((unit, framework))
        shards = framework.shards_of(unit, may_gather=False)
        for owner, name, shard in shards:
            self._sharded.setdefault(id(owner), {})[name] = shard
        self._optimizer_parameters |= framework.optimizer_parameters(unit, shards)

    def _visit(self, module: Any, path: _ModulePath) -> None:
        kind, inner, framework = classify(module.__class__)
        if framework:
            self._note_unit(module, framework)
        self.modules.append((path.name, module))
        sharded = self._sharded.get(id(module), {})
        others = {name: p for name, p in module._parameters.items() if name not in sharded}
        for name, value in (sharded | others).items():
            if kind is ModuleKind.QUANTISED and name == "weight":
                self._add_quantised(path, module, value)
            elif value is not None and name != "_flat_param":
                if name in others and "_is_fsdp_managed_module" in module.__dict__:
                    self._require_unit(path.name + name, value)
                self._add(path, name, value)
        for name, value in module._buffers.items():
            if value is not None and name not in module._non_persistent_buffers_set:
                self._add(path, name, value, is_buffer=True)
            elif type(value) is torch.Tensor and value.dtype in NAMES and not value.is_sparse:
                shard = Shard(value.detach(), value.shape, path.name + name)
                self.passing.append(RawTensor(path.name + name, "", shard, True, tensor=value))
        of_peft = kind not in (ModuleKind.PLAIN, ModuleKind.QUANTISED) and _is_of_peft(type(module))
        for name, child in module._modules.items():
            if child is None or (inner and name == "_original_module"):  # Fabric's second copy
                continue
            step = f"{name}."
            if name == inner:
                onward = path._replace(peft_name=path.peft_name + (step if of_peft else ""))
            elif of_peft and name in _TO_THE_BASE:
                onward = _ModulePath(
                    path.name, path.peft_name + step, path.base_layers + step, path.is_adapter
                )
            else:
                within = path.name + (path.base_layers if of_peft else "") + step
                onward = _ModulePath(within, path.peft_name + step, "", path.is_adapter or of_peft)
            self._visit(child, onward)

    def _require_unit(self, name: str, value: Any) -> None:
        frameworks = (classify(module.__class__)[2] for _, module in self.modules)
        if not isinstance(value, DTensor) and not any(frameworks):
            raise CheckpointError(
                f"{name} is managed by an FSDP unit outside the module that was given. Pass the "
                "module that FSDP or fully_shard returned"
            )

    def reshard(self) -> None:
        """Frees the gathered copies that a forward pass leaves, which would hide what is loaded."""
        for unit, framework in self._units:
            framework.reshard(unit)


def _is_of_peft(cls: type) -> bool:
    return any(base.__module__.startswith("peft.") for base in own_class(cls).__mro__)
