"""Lists a model's tensors under their clean names, by walking its real wrappers."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from weightsync import _fsdp1, _fsdp2, _native
from weightsync._errors import Error
from weightsync._tensors import BUFFER, PARAMETER, UNKNOWN, Shard, view_of
from weightsync._wrappers import Kind, classify, derives, own_class

Value = torch.Tensor | Shard


class Lora(NamedTuple):
    a: Value
    b: Value
    transposed: bool
    scale: float


Entry = tuple[str, Value, int, Lora | None]  # name, value, role, adapter


def entries_of_pairs(pairs: Iterable[tuple[str, torch.Tensor]]) -> list[Entry]:
    # Once resumed, a generator may unmerge, free or reuse what it has yielded.
    is_lazy = isinstance(pairs, Iterator)
    keys, values = [], []
    for key, tensor in pairs:
        if not isinstance(key, str) or not isinstance(tensor, torch.Tensor):
            raise Error(f"expected a name and a tensor, but {key!r} is a {type(tensor).__name__}")
        role = PARAMETER if isinstance(tensor, torch.nn.Parameter) else UNKNOWN
        if is_lazy and not isinstance(tensor, DTensor):
            view_of(tensor, key)  # refuses what cannot be copied either
        keys.append(key)
        values.append((tensor.detach().clone() if is_lazy else tensor, role))
    named = zip(_native.clean_names(keys), values, strict=True)
    return [(name, tensor, role, None) for name, (tensor, role) in named if name]


class Walk:
    """One pass over a model as it is now. Nothing is kept between passes, so nothing goes stale."""

    def __init__(self, model: object) -> None:
        self.entries: list[Entry] = []
        self.root: Any = None  # the module inside all wrappers
        # By module: the parameters that FSDP keeps elsewhere.
        self._sharded: dict[int, dict[str, Value]] = {}
        self._gathered: set[int] = set()
        self._in_unit = False  # whether the way here led through an FSDP unit
        if isinstance(model, torch.nn.Module):
            self.root, kind = self._unwrap(model)
            self._visit(self.root, kind, "")
        elif isinstance(model, Mapping):
            self.entries = entries_of_pairs(model.items())
        elif callable(model):
            self.entries = entries_of_pairs(model())
        else:
            raise Error(f"the model must be a module or a dict of tensors, not {type(model)}")

    def _unwrap(self, module: Any) -> tuple[Any, Kind]:
        while True:
            kind, child, is_fsdp2 = classify(module.__class__)
            if is_fsdp2 or kind is Kind.FSDP1:
                self._in_unit = True
            if is_fsdp2:
                for owner, name, shard in _fsdp2.hidden_shards(module):
                    self._sharded.setdefault(id(owner), {})[name] = shard
                    self._gathered.add(id(owner))
            if not child:
                return module, kind
            if kind is Kind.FSDP1:
                for owner, name, piece in _fsdp1.pieces_of(module):
                    self._sharded.setdefault(id(owner), {})[name] = piece
            elif child == "base_model" and module.active_peft_config.is_prompt_learning:
                raise _unsupported("the model", module.active_peft_config.peft_type.value)
            if len(module._modules) > 1 or module._parameters or module._buffers:
                _require_bare(module, child)
            module = module._modules[child]

    def _parameters(self, module: Any) -> Mapping[str, Any]:
        own: dict[str, Any] = module._parameters
        sharded = self._sharded.get(id(module)) if self._sharded else None
        if sharded is None:
            return own
        if own.keys() <= sharded.keys():
            return sharded
        # FSDP1 reorders `own` as it gathers and frees, and not alike on all ranks.
        return sharded | {name: value for name, value in own.items() if name not in sharded}

    def _visit(self, module: Any, kind: Kind, prefix: str, lora: Lora | None = None) -> None:
        if kind is not Kind.PLAIN:
            self._visit_adapted(module, kind, prefix)
            return
        in_unit = self._in_unit
        if not in_unit and "_is_fsdp_managed_module" in module.__dict__:
            _require_own_shards(module, prefix)
        for name, value in self._parameters(module).items():
            if value is not None and name != "_flat_param":
                adapter = lora if name == "weight" else None
                self.entries.append((prefix + name, value, PARAMETER, adapter))
        for name, value in module._buffers.items():
            if value is not None and name not in module._non_persistent_buffers_set:
                self.entries.append((prefix + name, value, BUFFER, None))
        for name, child in module._modules.items():
            if child is not None:
                child, kind = self._unwrap(child)
                self._visit(child, kind, f"{prefix}{name}.")
                self._in_unit = in_unit

    def _visit_adapted(self, layer: Any, kind: Kind, prefix: str) -> None:
        if kind is Kind.LORA:
            base, kind = self._unwrap(layer._modules["base_layer"])
            self._visit(base, kind, prefix, self._lora_of(layer, base, prefix[:-1]))
        elif kind is Kind.MODULES_TO_SAVE:
            copies, active = layer.modules_to_save, layer.active_adapters
            replaced = active and not layer.disable_adapters and all(a in copies for a in active)
            chosen = copies[active[0]] if replaced else layer.original_module
            self._visit(*self._unwrap(chosen), prefix)
        else:
            cls = own_class(type(layer))
            raise _unsupported(prefix[:-1] or "the model", f"{cls.__module__}.{cls.__name__}")

    def _lora_of(self, layer: Any, base: Any, name: str) -> Lora | None:
        """What the layer's forward pass adds to its base layer."""
        if layer.merged_adapters:
            if layer.disable_adapters or id(base) in self._gathered:
                raise Error(f"{name} has an adapter merged in for the moment. Unmerge it first")
            return None
        is_embedding = isinstance(base, torch.nn.Embedding)
        stem = "lora_embedding_" if is_embedding else "lora_"
        a, b = layer._modules[stem + "A"], layer._modules[stem + "B"]
        active = [adapter for adapter in layer.active_adapters if adapter in a]
        if not active or layer.disable_adapters:
            return None
        if len(active) > 1:
            raise _unsupported(name, f"several active adapters ({', '.join(active)})")
        adapter = active[0]
        if variant := layer.lora_variant.get(adapter):
            raise _unsupported(name, type(variant).__name__)
        if layer.lora_bias.get(adapter):
            raise _unsupported(name, "lora_bias")
        is_linear = isinstance(base, torch.nn.Linear)
        is_conv1d = not is_linear and derives(type(base), "transformers.pytorch_utils", "Conv1D")
        if not (is_linear or is_embedding or is_conv1d) or "weight" not in self._parameters(base):
            raise _unsupported(name, f"LoRA on a {type(base).__name__}")
        if is_embedding:
            factors = self._parameters(a)[adapter], self._parameters(b)[adapter]
        else:
            factors = self._weight(a._modules[adapter]), self._weight(b._modules[adapter])
        return Lora(*factors, not is_linear, float(layer.scaling[adapter]))

    def _weight(self, linear: Any) -> Any:
        if type(linear) is not torch.nn.Linear:
            linear = self._unwrap(linear)[0]
        return (self._sharded.get(id(linear)) or linear._parameters)["weight"]


def _require_bare(wrapper: torch.nn.Module, child: str) -> None:
    """Refuses a tensor that was hung on a wrapper, as it has no name in the model."""
    held = [*wrapper.named_parameters(recurse=False), *wrapper.named_buffers(recurse=False)]
    for name, other in wrapper.named_children():
        if name != child:
            held += [*other.named_parameters(name), *other.named_buffers(name)]
    for name, _ in held:
        if name != "_flat_param":
            raise Error(
                f"{name} belongs to the {type(wrapper).__name__} around the model. Put it in the "
                "model, or pass the model inside"
            )


def _require_own_shards(module: torch.nn.Module, prefix: str) -> None:
    """Without its FSDP unit, a parameter may be a bare slice, a low-precision copy or absent."""
    names = [n for n, p in module._parameters.items() if not isinstance(p, DTensor | None)]
    for name, value in vars(module).items():
        if isinstance(value, torch.Tensor) and hasattr(value._base, "_is_flat_param"):
            names.append(name)
    if names:
        raise Error(
            f"{prefix}{names[0]} is managed by an FSDP unit outside the module that was given. "
            "Pass the module that FSDP or fully_shard returned"
        )


def _unsupported(name: str, what: str) -> Error:
    return Error(
        f"{name} uses {what}, which weightsync cannot merge. It merges one plain LoRA adapter on "
        "Linear, Conv1D and Embedding layers, and modules_to_save"
    )
