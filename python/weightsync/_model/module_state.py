"""What modules hold besides their weights: extra state, and non-persistent buffers.

The tensors and numbers in extra state are sent with a version. Everything else is summarised, and
compared along with the config.
"""

import contextlib
import functools
import hashlib
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from weightsync import _native
from weightsync._errors import Mismatch
from weightsync._model.module_kinds import library_of, own_class
from weightsync._model.source import uses_in_forward, uses_of
from weightsync._model.tensors import view_of

EXTRA_STATE = "_extra_state"

# These libraries' extra state is the history of FP8 scales, which only training reads.
_FOR_TRAINING = ("transformer_engine", "megatron")
# In these libraries' own modules, all non-persistent buffers derive from the config.
_DERIVE_BUFFERS = ("torch", "transformers", "transformers_modules", "diffusers", "timm")
_DERIVED_OR_CACHED = re.compile(
    r"cache|scratch|workspace|inv_freq|freqs|rope|rotary|causal|position_ids|(\b|_)(cos|sin)(\b|_)"
)
_NUMBERS: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}


@functools.lru_cache(maxsize=1024)
def has_extra_state(cls: type[torch.nn.Module]) -> bool:
    method = cls.get_extra_state
    return method is not torch.nn.Module.get_extra_state and library_of(method) not in _FOR_TRAINING


@functools.lru_cache(maxsize=4096)
def _may_be_trained(cls: type, name: str) -> bool:
    """Whether the forward pass may read this non-persistent buffer, and training may change it."""
    if _DERIVED_OR_CACHED.search(name):
        return False
    if library_of(own_class(cls)) in _DERIVE_BUFFERS and name in _names_in(own_class(cls)):
        return False
    is_counter = {use.writes() for use in uses_of(cls, name)} == {True}
    in_eval_mode = (u for u in uses_in_forward(cls, name) if u.is_reached(None) is not False)
    return not is_counter and not any(use.writes() for use in in_eval_mode)


def _names_in(cls: type) -> set[object]:
    """Returns the names and constants that the class's methods use."""
    methods = (each for owner in cls.__mro__ for each in vars(owner).values())
    codes = [getattr(each, "__wrapped__", each) for each in methods]
    codes = [each.__code__ for each in codes if hasattr(each, "__code__")]
    return {name for code in codes for name in (*code.co_names, *code.co_consts)}


def _map_leaves(value: Any, name: str, function: Callable[[str, Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(v, f"{name}.{i}", function) for i, v in enumerate(value))
    if isinstance(value, dict):
        return {key: _map_leaves(each, f"{name}.{key}", function) for key, each in value.items()}
    return function(name, value)


def _as_tensor(leaf: Any) -> torch.Tensor | None:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach()
    if type(leaf) in _NUMBERS and not (type(leaf) is int and abs(leaf) >= 2**63):
        return torch.tensor(leaf, dtype=_NUMBERS[type(leaf)], device="cpu")
    return None


class ModuleState:
    """The present state of a model's modules, under the names that a state dict would use."""

    def __init__(self, modules: Mapping[str, Any], skips: Callable[[str], bool]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        """The extra state that is sent with a version."""
        self.others: dict[str, Any] = {}
        """The state that is not sent, and so must be equal in the trainer and the engine."""
        for prefix, module in modules.items():
            for name, value in _held_by(module):
                can_be_set = type(module).set_extra_state is not torch.nn.Module.set_extra_state
                is_sent = name == EXTRA_STATE and can_be_set
                _map_leaves(value, prefix + name, functools.partial(self._add, skips, is_sent))

    def _add(self, skips: Callable[[str], bool], is_sent: bool, name: str, leaf: Any) -> None:
        if leaf is None or skips(name):
            return
        if is_sent and (tensor := _as_tensor(leaf)) is not None:
            self.tensors[name] = tensor
        elif not isinstance(leaf, torch.Tensor) or not leaf.is_meta:
            self.others[name] = leaf

    def summaries(self, prefix: str) -> dict[str, str]:
        """Summarises the unsent state of the model at `prefix`.

        Each key includes the tensor's shape, as the shape may depend on a sequence length.
        """
        return {
            name.removeprefix(prefix) + _shape_of(leaf): _summary_of(leaf)
            for name, leaf in self.others.items()
            if name.startswith(prefix)
        }


def _shape_of(leaf: Any) -> str:
    return f" {list(leaf.shape)}" if getattr(leaf, "ndim", 0) else ""


def _held_by(module: Any) -> Iterator[tuple[str, Any]]:
    for name in sorted(module._non_persistent_buffers_set):
        if _may_be_trained(module.__class__, name):
            yield name, module._buffers.get(name)
    if has_extra_state(module.__class__):
        yield EXTRA_STATE, module.get_extra_state()


def _summary_of(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        leaf = getattr(leaf, "_local_tensor", leaf).detach().cpu()
        # The two sides may differ in dtype.
        leaf = leaf.bfloat16().float() if leaf.is_floating_point() else leaf
        if leaf.numel() <= 4:
            return str(leaf.tolist())
        return f"a tensor with the hash {_digest_of(leaf)}"
    if isinstance(leaf, str | int | float):
        return repr(leaf)
    with contextlib.suppress(Exception):  # pickling may fail in any way
        digest = hashlib.sha256(pickle.dumps(leaf, protocol=4)).hexdigest()
        return f"a {type(leaf).__name__} with the hash {digest[:12]}"
    return f"a {type(leaf).__name__}"


def _digest_of(tensor: torch.Tensor) -> str:
    return _native.digest_of(view_of(tensor.contiguous(), "a buffer"))[:12]


class UnsentStateCheck:
    """Refuses unsent state that training has changed, as no engine or checkpoint would get it."""

    def __init__(self, ignored: list[str]) -> None:
        self._ignored = [f".{name}." for name in ignored]
        self._first: dict[str, Any] = {}

    def check(self, state: ModuleState) -> None:
        for name, leaf in state.others.items():
            if any(each in f".{name}." for each in self._ignored):
                continue
            is_tensor = isinstance(leaf, torch.Tensor)
            now: Any = getattr(leaf, "_local_tensor", leaf) if is_tensor else _summary_of(leaf)
            if name not in self._first:
                self._first[name] = now.detach().clone() if is_tensor else now
            if _has_changed(self._first[name], now):
                is_buffer = EXTRA_STATE not in name
                raise Mismatch(
                    f"{name} has changed since the publisher was made, and no engine or checkpoint "
                    "would get its new value. "
                    + (
                        "Register the buffer with persistent=True"
                        if is_buffer
                        else "Give it as a tensor or a number, and define set_extra_state"
                    )
                    + ", or list it in ignore_config if the forward pass does not depend on it"
                )


def _has_changed(first: Any, now: Any) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(now, torch.Tensor)):
        return type(first) is not type(now) or first != now
    if first.shape != now.shape:
        return False
    first = first.to(now.device)
    # Mixed precision casts buffers, in either direction.
    is_cast = torch.equal(first.to(now.dtype), now) or torch.equal(now.to(first.dtype), first)
    return not is_cast and not torch.equal(first.nan_to_num(), now.nan_to_num())


def set_extra_state(modules: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
    """Gives each module the values of `tensors`, in the structure that its own state has."""

    def new_leaf(name: str, old: Any) -> Any:
        if name not in tensors:
            return old
        return tensors[name].clone() if isinstance(old, torch.Tensor) else tensors[name].item()

    for prefix, module in modules.items():
        name = prefix + EXTRA_STATE
        if has_extra_state(module.__class__) and any(each.startswith(name) for each in tensors):
            module.set_extra_state(_map_leaves(module.get_extra_state(), name, new_leaf))
