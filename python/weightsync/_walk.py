"""Lists a model's tensors under their clean names, by walking its real wrappers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from weightsync import _fsdp1, _fsdp2, _native
from weightsync._adapters import Adapters, Change, Choice, Value, unsupported
from weightsync._errors import Error
from weightsync._tensors import BUFFER, PARAMETER, UNKNOWN, view_of
from weightsync._wrappers import Kind, classify, own_class

Entry = tuple[str, Value, int, Sequence[Change]]  # name, value, role, what adapters do to it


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
    return [(name, tensor, role, ()) for name, (tensor, role) in named if name]


class Walk:
    """One pass over a model as it is now. Nothing is kept between passes, so nothing goes stale."""

    def __init__(self, model: object, adapter: Choice = None) -> None:
        self._adapters = Adapters(adapter, self._parameters_within)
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
        self._adapters.require_choice_found()
        del self._adapters  # whose reference to this would keep the tensors until a collection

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
                raise unsupported("the model", module.active_peft_config.peft_type.value)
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

    def _visit(
        self, module: Any, kind: Kind, prefix: str, changes: Sequence[tuple[str, Change]] = ()
    ) -> None:
        if kind is not Kind.PLAIN:
            self._visit_adapted(module, kind, prefix, changes)
            return
        in_unit = self._in_unit
        if not in_unit and "_is_fsdp_managed_module" in module.__dict__:
            _require_own_shards(module, prefix)
        parameters = self._parameters(module)
        for name, _ in changes:
            if parameters.get(name) is None:
                raise unsupported(prefix[:-1], f"LoRA on a {type(module).__name__}")
        for name, value in parameters.items():
            if value is not None and name != "_flat_param":
                own = [change for target, change in changes if target == name] if changes else ()
                self.entries.append((prefix + name, value, PARAMETER, own))
        for name, value in module._buffers.items():
            if value is not None and name not in module._non_persistent_buffers_set:
                self.entries.append((prefix + name, value, BUFFER, ()))
        for name, child in module._modules.items():
            if child is not None:
                child, kind = self._unwrap(child)
                self._visit(child, kind, f"{prefix}{name}.")
                self._in_unit = in_unit

    def _visit_adapted(
        self, layer: Any, kind: Kind, prefix: str, outer: Sequence[tuple[str, Change]]
    ) -> None:
        name = prefix[:-1] or "the model"
        if kind in (Kind.LORA, Kind.TOKENS):
            base, inner = self._unwrap(layer._modules["base_layer"])
            owners = (base, layer.get_base_layer()) if layer.merged_adapters else ()
            is_stale = any(id(owner) in self._gathered for owner in owners)
            if kind is Kind.LORA:
                own = self._adapters.of_lora(layer, base, name, is_stale)
            else:
                own = self._adapters.of_tokens(layer, base, name, is_stale)
            self._visit(base, inner, prefix, [*own, *outer])
        elif kind is Kind.MODULES_TO_SAVE and outer:
            raise unsupported(name, "an adapter on top of modules_to_save")
        elif kind is Kind.MODULES_TO_SAVE:
            copies = layer.modules_to_save
            wanted = self._adapters.wanted(layer, copies)
            if self._adapters.follows_model and len(wanted) < len(layer.active_adapters):
                wanted = []  # as its forward pass has it
            self._visit(
                *self._unwrap(copies[wanted[0]] if wanted else layer.original_module), prefix
            )
        else:
            cls = own_class(type(layer))
            raise unsupported(name, f"{cls.__module__}.{cls.__name__}")

    def _parameters_within(self, module: Any) -> Mapping[str, Any]:
        if type(module) is not torch.nn.Linear:
            module = self._unwrap(module)[0]
        return self._parameters(module)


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
