"""Classifies the entries of the user's `state`, and lists the settings that a resume compares."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

from weightsync._checkpoints.state import data_loaders, generators
from weightsync._checkpoints.state.holdings import Holdings, ParameterPart, RawTensor
from weightsync._checkpoints.state.master_copies import (
    COUNTERS,
    MasterCopyFinder,
    engines_around,
    refuse_megatrons_optimizer,
)
from weightsync._errors import CheckpointError, Error, require_utf8

# These config keys depend on where and how a model was loaded, and do not affect what it computes.
_INCIDENTAL = frozenset(
    ("transformers_version", "architectures", "auto_map", "dtype", "torch_dtype", "use_cache")
) | {"quantization_config", "distributed_config", "name_or_path", "gradient_checkpointing"}
_OF_AN_ADAPTER = ("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")


@dataclasses.dataclass
class PerRank:
    """Marks a value in `state` as specific to each rank, such as a data loader's position.

    If the number of ranks has changed, the saved value has no meaning, and `resume` leaves the
    current one unchanged.
    """

    value: Any


@dataclasses.dataclass
class Entry:
    """The getter and setter of an entry of `state` that is neither a model nor an optimizer."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    is_object: bool = False
    is_of_a_module: bool = False
    is_data_loader: bool = False
    is_optional: bool = False  # whether a checkpoint may lack it, and a warm start ignores it
    # Returns why a saved value cannot be restored exactly, or None.
    mismatch: Callable[[Any], str | None] | None = None


def call_entry(path: str, method: Callable[..., Any], *arguments: Any) -> Any:
    """Calls an entry's `get` or `set`, which may be the user's own code, and says which failed."""
    try:
        return method(*arguments)
    except Error:
        raise
    except Exception as error:
        action = "take its saved state" if arguments else "give its state"
        raise CheckpointError(
            f"state[{path!r}] failed to {action}, with {type(error).__name__}: {error}"
        ) from error


def _is_live(value: Any) -> bool:
    """Whether the value, or anything that it contains, is restored in place."""
    if isinstance(value, dict | list | tuple):
        return any(map(_is_live, value.values() if isinstance(value, dict) else value))
    if isinstance(value, torch.Tensor):
        return type(value) is not torch.Tensor or value.requires_grad
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)  # or PerRank
    return is_dataclass or _is_stateful(value) or generators.access_to(value) is not None


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_a_plain_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not _is_stateful(value)


class _Fields:
    """Gives a dataclass's fields by key. It also sets those of a frozen dataclass."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)


class Entries:
    """The model and the contents of `state`, sorted into models, optimizers and other entries.

    Each entry has a path: its key, or its nested keys joined by slashes. The model's path is empty.
    """

    def __init__(self, model: Any, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not all(key and type(key) is str for key in state):
            raise CheckpointError("state must be a dict whose keys are names")
        self.models = {"": Holdings(model)}
        self.optimizers: dict[str, Any] = {}
        self.others: dict[str, Entry] = {}
        self.per_rank: set[str] = set()
        self.dicts: dict[str, Any] = {"": state}  # the dicts that contain entries
        self._paths = {""}
        self.master_copies = MasterCopyFinder()
        modules = [module for _, module in self.models[""].modules]
        self.master_copies.add_model(modules)
        self._engines = engines_around(modules)[:1]
        for engine in self._engines:
            self.others["DeepSpeed's step counts"] = _counters_of(engine)
            if _is_stateful(own := engine.lr_scheduler):
                entry = Entry(own.state_dict, own.load_state_dict, True, is_optional=True)
                self.others["DeepSpeed's scheduler"] = entry
        for key in state:
            self._add(key, state, key)
        for holdings in self.models.values():
            for prefix, module in holdings.modules:
                if extra := _extra_state_of(module):
                    self.others[f"{prefix}_extra_state"] = extra

    def _add(self, path: str, holder: Any, key: Any, is_per_rank: bool = False) -> None:
        value = holder[key]
        if isinstance(value, PerRank):
            return self._add(path, vars(value), "value", True)
        if path in self._paths:
            raise CheckpointError(f"state has {path} twice")
        require_utf8("a key of state", path, CheckpointError)
        self._paths.add(path)
        if is_per_rank:
            self.per_rank.add(path)
        refuse_megatrons_optimizer(path, value)
        is_tensor = isinstance(value, torch.Tensor)
        is_model = isinstance(value, torch.nn.Module) or (is_tensor and _is_live(value))
        if is_model:
            self.models[path] = Holdings({"": value} if is_tensor else value, f"{path}:")
            self.master_copies.add_model([module for _, module in self.models[path].modules])
        elif copies := self.master_copies.of(value):
            self.optimizers[path] = copies
        elif isinstance(value, torch.optim.Optimizer):
            self.optimizers[path] = value
        elif is_tensor:
            self.others[path] = _of_tensor(holder, key)
        elif not _is_live(value):
            self.others[path] = Entry(lambda: value, _setter(holder, key))
        elif isinstance(value, dict | list | tuple):
            if isinstance(value, dict):
                self.dicts[path] = value
            for inner in value if isinstance(value, dict) else range(len(value)):
                self._add(f"{path}/{inner}", value, inner, is_per_rank)
        elif _is_a_plain_dataclass(value):
            for field in dataclasses.fields(value):
                if hasattr(value, field.name):
                    self._add(f"{path}/{field.name}", _Fields(value), field.name, is_per_rank)
        elif data_loaders.is_data_loader(value):
            loader = data_loaders.DataLoaderState(path, value)
            self.others[path] = Entry(
                loader.get,
                loader.set,
                is_object=True,
                is_data_loader=True,
                mismatch=loader.mismatch,
            )
        else:
            get, put = generators.access_to(value) or (value.state_dict, value.load_state_dict)
            self.others[path] = Entry(get, put, is_object=True)

    def require_between_steps(self) -> None:
        """Accelerate sets the boundary itself, and calls `step` only there."""
        for engine in self._engines:
            done, needed = engine.micro_steps, engine.gradient_accumulation_steps()
            if done % needed and engine._is_gradient_accumulation_boundary is None:
                raise CheckpointError(
                    f"DeepSpeed has the gradients of {done % needed} of {needed} micro-batches, "
                    "which a checkpoint would lose. Save only after a step of the optimizer"
                )

    def drop(self, paths: set[str]) -> None:
        tables: list[dict[str, Any]] = [self.models, self.optimizers, self.others]
        for table in tables:
            for path in paths:
                table.pop(path, None)

    def gpus(self) -> set[int]:
        return {each.shard.local.get_device() for each in self.held() if each.shard.local.is_cuda}

    def non_persistent_buffers(self) -> list[RawTensor]:
        return [each for holdings in self.models.values() for each in holdings.passing]

    def held(self) -> list[RawTensor]:
        return [each for holdings in self.models.values() for each in holdings.held]

    def members(self) -> dict[int, list[ParameterPart]]:
        found: dict[int, list[ParameterPart]] = {}
        for holdings in reversed(self.models.values()):  # the main model's names win
            found |= holdings.members
        return found

    def settings(self) -> dict[str, Any]:
        """Returns the settings that affect what a model computes, but show in no tensor."""
        flat: dict[str, Any] = {}
        for path, holdings in self.models.items():
            prefix = f"{path}:" if path else ""
            if (pretrained := holdings.pretrained()) is not None:
                _flatten(pretrained.config, f"{prefix}config.", flat)
            for _, module in holdings.modules:
                for name, config in module.__dict__.get("peft_config", {}).items():
                    own = {key: getattr(config, key, None) for key in _OF_AN_ADAPTER}
                    flat |= {f"{prefix}adapter.{name}.{key}": own[key] for key in own}
            if kinds := {_quantisation_of(module) for _, module in holdings.modules} - {None}:
                flat[f"{prefix}quantisation"] = sorted(map(str, kinds))
            merged = (m.__dict__.get("merged_adapters", ()) for _, m in holdings.modules)
            flat[f"{prefix}merged_adapters"] = sorted({name for each in merged for name in each})
        return dict(json.loads(json.dumps(flat, default=lambda value: type(value).__name__)))


def _counters_of(engine: Any) -> Entry:
    def get() -> dict[str, int]:
        return {name: getattr(engine, name) for name in COUNTERS}

    def put(saved: dict[str, int]) -> None:
        for name in COUNTERS:
            setattr(engine, name, saved[name])

    return Entry(get, put, is_object=True, is_optional=True)


def _quantisation_of(module: Any) -> tuple[str, int] | None:
    state = getattr(module._parameters.get("weight"), "quant_state", None)
    state = state or module.__dict__.get("quant_state")
    return (state.quant_type, state.blocksize) if state else None


def _extra_state_of(module: Any) -> Entry | None:
    """Returns an entry for a module's extra state or custom state dict, as torchmetrics has."""
    cls: Any = type(module)
    if cls.get_extra_state is not torch.nn.Module.get_extra_state:
        return Entry(module.get_extra_state, module.set_extra_state, True, True)
    if cls.state_dict is torch.nn.Module.state_dict or module._modules or module._parameters:
        return None
    return Entry(module.state_dict, module.load_state_dict, True, True)


def _flatten(config: Any, prefix: str, flat: dict[str, Any]) -> None:
    for key, value in vars(config).items():
        if key.startswith("_") or key in _INCIDENTAL or key.endswith("_token_id"):
            continue
        if hasattr(value, "sub_configs"):
            _flatten(value, f"{prefix}{key}.", flat)
        else:
            flat[prefix + key] = value


def _setter(holder: Any, key: Any) -> Callable[[Any], None]:
    def put(value: Any) -> None:
        # Update a dict or list in place, because the user may hold other references to it.
        old = holder[key]
        if isinstance(old, dict) and isinstance(value, dict):
            old.clear()
            old.update(value)
        elif type(old) is type(value) is list:
            old[:] = value
        elif not isinstance(holder, tuple) or old != value:
            holder[key] = value

    return put


def _of_tensor(holder: Any, key: Any) -> Entry:
    def put(value: Any) -> None:
        with contextlib.suppress(AttributeError):  # the saved value is not a tensor
            if (value.shape, value.dtype) == (holder[key].shape, holder[key].dtype):
                holder[key].detach().copy_(value)
                return
        holder[key] = value

    return Entry(lambda: holder[key], put)
