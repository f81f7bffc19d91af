"""Lists a model's tensors under their unwrapped names, by walking through its wrapper modules."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch.distributed.tensor import DTensor

from weightsync import _native
from weightsync._errors import Error, require_utf8
from weightsync._model import computed, rwkv
from weightsync._model.bitsandbytes import Quantised, weight_of
from weightsync._model.hf_layout.conversions import Stored
from weightsync._model.module_kinds import ModuleKind, classify, own_class, root_framework
from weightsync._model.module_state import has_extra_state
from weightsync._model.peft import uncalled, unmerged
from weightsync._model.peft.adapters import Adapters, Change, Choice, Value, unsupported
from weightsync._model.sharding import Framework, GatheredShards, deepspeed, stated
from weightsync._model.tensors import ADAPTER, BUFFER, PARAMETER, UNKNOWN, Shard, view_of
from weightsync._model.user_wrappers import sidecar_entry_of
from weightsync._native import Role

if TYPE_CHECKING:
    from weightsync._model.hf_layout.names import Naming

# A tensor's name, its value, its role, and the changes that adapters make to it.
Entry = tuple[str, Value | Quantised, Role, Sequence[Change]]


def entries_of_pairs(pairs: Iterable[Any]) -> list[Entry]:
    """Each item is a name and a tensor, or a public Shard."""
    # Once resumed, a generator may unmerge, free or reuse what it has yielded.
    is_lazy = isinstance(pairs, Iterator)
    keys: list[str] = []
    values: list[tuple[Value, Role]] = []
    for key, tensor in map(stated.named_tensor, pairs):
        if not isinstance(key, str) or not isinstance(tensor, torch.Tensor | Shard):
            raise Error(f"expected a name and a tensor, but {key!r} is a {type(tensor).__name__}")
        require_utf8("the name of a tensor", key)
        if ".quant_state.bitsandbytes__" in key or key.endswith(".SCB"):
            raise Error(f"{key} belongs to a quantised weight. Pass the module, not its tensors")
        role = PARAMETER if isinstance(tensor, torch.nn.Parameter) else UNKNOWN
        if not isinstance(tensor, Shard):
            tensor = deepspeed.read_from_a_dict(tensor, key)
        keys.append(key)
        values.append((_copy_of(tensor, key) if is_lazy else tensor, role))
    named = zip(_native.clean_names(keys), values, strict=True)
    return [(name, tensor, role, ()) for name, (tensor, role) in named if name]


def _copy_of(value: Value, name: str) -> Value:
    if isinstance(value, Shard):
        copy = value.local.detach().clone()
        return value._replace(local=copy, identity=id(copy))
    if not isinstance(value, DTensor):
        view_of(value, name)  # refuses an unreadable tensor before it is cloned
    return value.detach().clone()


class StoredLayout(NamedTuple):
    """How a model is stored whose tensors are not transformers'. See frameworks/."""

    forms: Mapping[str, Stored]  # by an entry's name, if that is not the stored name
    linears: list[str]  # the stored names of the weights that can be quantised to FP8


class Walk:
    """One pass over a model as it is now. fingerprints.py tells when the next pass can be left out.

    For each module, `_unwrap` steps through its wrappers and collects FSDP's shards. `_visit` then
    lists its tensors in `entries`, and recurses. A PEFT layer goes through `_visit_adapted`, which
    attaches the adapters' changes to the tensors of the base layer.
    """

    def __init__(
        self,
        model: object,
        adapter: Choice = None,
        naming: "Naming | None" = None,
        merges: bool = True,
    ) -> None:
        """If `merges` is False, the adapters' own tensors are listed too."""
        self._adapters = Adapters(adapter, self._parameters_within)
        self._wrappers = naming.wrappers if naming else []
        self._skips = naming.skips if naming and naming.has_skips else None
        self.skipped: list[str] = []  # the prefixes of whole modules
        self.merges = merges
        # False once the walk has read something that fingerprints.py does not record.
        self.is_repeatable = True
        self.has_adapter_layers = False
        self.entries: list[Entry] = []
        self.stored: StoredLayout | None = None
        # By prefix: the unwrapped modules, and the JSON settings of users' wrappers around them.
        self.modules: dict[str, Any] = {}
        self.wrapped: dict[str, str] = {}
        # The few modules that have hooks, extra state, non-persistent buffers or computed weights.
        self.irregular: dict[str, Any] = {}
        # `lora_layers` and `trained` are filled only if `merges` is False.
        self.lora_layers: dict[str, Any] = {}
        self.trained: set[str] = set()  # base tensors that are sent with the adapter
        self.configs: dict[str, Mapping[str, Any]] = {}  # by the prefix of each PEFT model
        # By a module's id: the shards of its parameters that a framework keeps outside the module.
        self._sharded: dict[int, dict[str, Value]] = {}
        self._gathered: set[int] = set()
        self._in_unit = False  # whether the current module is inside an FSDP unit
        if isinstance(model, torch.nn.Module):
            if framework := root_framework():
                self._note_unit(model, framework)
            self._visit(*self._unwrap(model, ""), "")
        elif stated.is_a_list_of_shards(model):
            self.entries = entries_of_pairs(cast(Iterable[Any], model))
        elif isinstance(model, Mapping):
            self.entries = entries_of_pairs(model.items())
        elif callable(model):
            self.entries = entries_of_pairs(model())
            self.is_repeatable = False
        else:
            raise Error(
                "the model must be a module or a dict of tensors, or a list of Shards, "
                f"not {type(model)}"
            )
        self._adapters.require_choice_found()
        if not merges:
            self.trained |= unmerged.resized_embeddings(self.modules)
        self.adapters = set() if self._adapters.has_merged else self._adapters.used
        del self._adapters  # breaks a reference cycle that would keep the tensors alive

    def adapter_name(self) -> str:
        if len(self.adapters) != 1 or not self.configs:
            names = ", ".join(map(repr, sorted(self.adapters))) or "none"
            raise Error(
                f"merge=False needs a PEFT model with one adapter that is active and not merged, "
                f"and this one has {names}. Choose one with adapter=, or unmerge it"
            )
        return next(iter(self.adapters))

    def inactive_adapters(self) -> set[str]:
        return {name for each in self.configs.values() for name in each} - self.adapters

    def _configs(self) -> list[Any]:
        return [config for each in self.configs.values() for config in each.values()]

    def _user_wrapper_child(self, module: Any, prefix: str | None) -> str:
        """Returns the name of the wrapped child if a user's Wrapper matches, and otherwise ""."""
        wrapper = next((each for each in self._wrappers if isinstance(module, each.cls)), None)
        if wrapper is None:
            return ""
        name = (prefix or "")[:-1] or type(module).__name__
        if module._modules.get(wrapper.inner) is None:
            raise Error(f"{name} has no child {wrapper.inner!r}, which its Wrapper names as inner")
        _require_bare(module, wrapper.inner, wrapper.sidecar is not None)
        if wrapper.sidecar is not None:
            if prefix is None:
                raise unsupported(name, "an adapter on the wrapper, and not on the layer in it")
            notes = [
                *json.loads(self.wrapped.get(prefix, "[]")),
                sidecar_entry_of(wrapper, module, name),
            ]
            self.wrapped[prefix] = json.dumps(notes, sort_keys=True)
            self.is_repeatable = False
        return wrapper.inner

    def _note_unit(self, unit: Any, framework: Framework) -> None:
        shards = framework.shards_of(unit, may_gather=True)
        self.is_repeatable &= not isinstance(shards, GatheredShards)
        for owner, name, shard in shards:
            self._sharded.setdefault(id(owner), {})[name] = shard
            if framework.LISTS_ONLY_GATHERED:
                self._gathered.add(id(owner))

    def _unwrap(self, module: Any, prefix: str | None = None) -> tuple[Any, ModuleKind]:
        """Returns the module inside all wrappers. `prefix` is None inside an adapter's layer."""
        while True:
            kind, child, framework = classify(module.__class__)
            if "peft_config" in module.__dict__ and prefix is not None:
                self.configs.setdefault(prefix, module.peft_config)
            if framework:
                self._in_unit = True
                self._note_unit(module, framework)
            if self._wrappers and (inner := self._user_wrapper_child(module, prefix)):
                module = module._modules[inner]
                continue
            if not child:
                return module, kind
            if child == "base_model" and module.active_peft_config.is_prompt_learning:
                raise unsupported("the model", module.active_peft_config.peft_type.value)
            if len(module._modules) > 1 or module._parameters or module._buffers:
                _require_bare(module, child)
            module = module._modules[child]

    def parameters_of(self, module: Any) -> Mapping[str, Any]:
        own: dict[str, Any] = module._parameters
        sharded = self._sharded.get(id(module)) if self._sharded else None
        if sharded is None:
            return own
        if own.keys() <= sharded.keys():
            return sharded
        # FSDP1 reorders `own` as it gathers and frees, and the order can differ between ranks.
        return sharded | {name: value for name, value in own.items() if name not in sharded}

    def _visit(
        self, module: Any, kind: ModuleKind, prefix: str, changes: Sequence[tuple[str, Change]] = ()
    ) -> None:
        if kind is not ModuleKind.PLAIN and kind is not ModuleKind.QUANTISED:
            self._visit_adapted(module, kind, prefix, changes)
            return
        self.modules[prefix] = module
        if (
            module._forward_pre_hooks
            or module._state_dict_hooks
            or module._non_persistent_buffers_set
            or _is_irregular(module.__class__)
        ):
            self.irregular[prefix] = module
        in_unit = self._in_unit
        if not in_unit and "_is_fsdp_managed_module" in module.__dict__:
            _require_own_shards(module, prefix)
        parameters = self.parameters_of(module)
        if kind is ModuleKind.QUANTISED:
            weight = weight_of(module, parameters["weight"], f"{prefix}weight")
            parameters = {**parameters, "weight": weight}
            self.is_repeatable = False
        for name, _ in changes:
            if parameters.get(name) is None:
                is_computed = isinstance(getattr(module, name, None), torch.Tensor)
                what = f"whose {name} is pruned or otherwise computed" * is_computed
                raise unsupported(prefix[:-1], f"LoRA on a {type(module).__name__} {what}".rstrip())
        for name, value in parameters.items():
            if value is not None and name != "_flat_param":
                own = [change for target, change in changes if target == name] if changes else ()
                self.entries.append((prefix + name, value, PARAMETER, own))
                if not self.merges and self._is_trained(name, value, bool(changes)):
                    self.trained.add(prefix + name)
        for name, value in module._buffers.items():
            if value is not None and name not in module._non_persistent_buffers_set:
                self.entries.append((prefix + name, value, BUFFER, ()))
        for key, child in module._modules.items():
            if child is not None:
                name = f"{prefix}{key}."
                if self._skips and self._skips(name):
                    self.skipped.append(name)
                    continue
                first = len(self.entries)
                child, kind = self._unwrap(child, name)
                self._visit(child, kind, name)
                self._in_unit = in_unit
                if kind is ModuleKind.LORA and uncalled.reads_of_weight(module.__class__, key):
                    self._keep_effective_changes(module, key, first)

    def _keep_effective_changes(self, parent: Any, child: str, first: int) -> None:
        self.is_repeatable = False
        for index in range(first, len(self.entries)) if self.merges else ():
            name, value, role, changes = self.entries[index]
            changes = uncalled.effective_changes(parent, child, name, changes, self._configs())
            self.entries[index] = name, value, role, changes

    def _is_trained(self, name: str, value: Any, is_adapted: bool) -> bool:
        if isinstance(value, Quantised):
            return False
        biases = {getattr(config, "bias", "none") for config in self._configs()}
        if name == "bias" and ("all" in biases or (is_adapted and "lora_only" in biases)):
            return True
        return bool(value.is_trained if isinstance(value, Shard) else value.requires_grad)

    def _list_adapter(
        self, layer: Any, kind: ModuleKind, prefix: str, own: Any, depth: int
    ) -> None:
        within = prefix + "base_layer." * depth
        if kind is ModuleKind.TOKENS and any(hasattr(c, "r") for c in self._configs()):
            within += "token_adapter."
        elif kind is ModuleKind.LORA and own:
            self.lora_layers[(prefix + layer.__dict__.get("parameter_name", "")).rstrip(".")] = (
                layer
            )
        for name, value in unmerged.tensors_of(layer, within, own):
            self.entries.append((name, value, ADAPTER, ()))

    def _visit_adapted(
        self, layer: Any, kind: ModuleKind, prefix: str, outer: Sequence[tuple[str, Change]]
    ) -> None:
        self.has_adapter_layers = True
        name = prefix[:-1] or "the model"
        if kind in (ModuleKind.LORA, ModuleKind.TOKENS):
            base, inner = self._unwrap(layer._modules["base_layer"])
            owners = (base, layer.get_base_layer()) if layer.merged_adapters else ()
            is_stale = any(id(owner) in self._gathered for owner in owners)
            if kind is ModuleKind.LORA:
                own = self._adapters.of_lora(layer, base, name, is_stale)
            else:
                own = self._adapters.of_tokens(layer, base, name, is_stale)
            if not self.merges:
                self._list_adapter(layer, kind, prefix, own, len(outer))
            self._visit(base, inner, prefix, [*own, *outer])
        elif kind is ModuleKind.MODULES_TO_SAVE and outer:
            raise unsupported(name, "an adapter on top of modules_to_save")
        elif kind is ModuleKind.MODULES_TO_SAVE:
            copies = layer.modules_to_save
            wanted = self._adapters.wanted(layer, copies)
            if self._adapters.follows_model and len(wanted) < len(layer.active_adapters):
                wanted = []  # PEFT's forward pass then uses the original module
            first = len(self.entries)
            chosen = copies[wanted[0]] if wanted else layer.original_module
            self._visit(*self._unwrap(chosen, prefix), prefix)
            if wanted and not self.merges:
                self.trained.update(entry[0] for entry in self.entries[first:])
        else:
            cls = own_class(type(layer))
            raise unsupported(name, f"{cls.__module__}.{cls.__name__}")

    def _parameters_within(self, module: Any) -> Mapping[str, Any]:
        if type(module) is not torch.nn.Linear:
            module = self._unwrap(module)[0]
        return self.parameters_of(module)


@functools.lru_cache(maxsize=1024)
def _is_irregular(cls: Any) -> bool:
    return has_extra_state(cls) or computed.may_compute(cls) or rwkv.rescales(cls)


def _require_bare(wrapper: torch.nn.Module, child: str, remakes_buffers: bool = False) -> None:
    """Refuses a tensor that belongs to a wrapper itself, as it has no name in the model."""
    held = [*wrapper.named_parameters(recurse=False), *wrapper.named_buffers(recurse=False)]
    for name, other in wrapper.named_children():
        if name not in (child, "_original_module"):  # Fabric holds the model a second time
            held += [*other.named_parameters(name), *other.named_buffers(name)]
    for name, tensor in held:
        if name != "_flat_param" and (
            isinstance(tensor, torch.nn.Parameter) or not remakes_buffers
        ):
            raise Error(
                f"{name} belongs to the {type(wrapper).__name__} around the model. Put it in the "
                "model, or pass the model inside"
            )


def _require_own_shards(module: torch.nn.Module, prefix: str) -> None:
    """Refuses a parameter whose FSDP unit is outside the model.

    Without its unit, the parameter may be a flat shard, a low-precision copy, or absent.
    """
    names = [n for n, p in module._parameters.items() if not isinstance(p, DTensor | None)]
    for name, value in vars(module).items():
        if isinstance(value, torch.Tensor) and hasattr(value._base, "_is_flat_param"):
            names.append(name)
    if names:
        raise Error(
            f"{prefix}{names[0]} is managed by an FSDP unit outside the module that was given. "
            "Pass the module that FSDP or fully_shard returned"
        )
