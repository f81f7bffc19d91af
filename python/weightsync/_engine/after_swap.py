"""Tells an engine's model that it has new weights, as `load_state_dict` would."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.modules.module import _IncompatibleKeys

from weightsync._model import rwkv
from weightsync._model.state_dict_hooks import is_users, overrides_saving


class _AlreadyLoaded(dict[str, Any]):
    """A module's own tensors, so that loading them copies nothing. A hook cannot replace one."""

    def __setitem__(self, name: str, value: Any) -> None:
        pass


def bump_versions(tensors: Iterable[torch.Tensor]) -> None:
    """What a layer has derived from a tensor is then seen to be stale."""
    torch.autograd.graph.increment_version(tensors)


@functools.lru_cache(maxsize=1024)
def _class_listens(cls: type[torch.nn.Module]) -> bool:
    return (
        cls.train is not torch.nn.Module.train
        or is_users(cls._load_from_state_dict)
        or rwkv.rescales(cls)
    )


def listeners_among(modules: Mapping[str, Any]) -> list[Any]:
    """The modules that `notify` has work for, children first."""
    return [
        module
        for module in reversed(list(modules.values()))
        if _class_listens(module.__class__)
        or module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
    ]


def notify(modules: list[Any]) -> None:
    for module in modules:
        rwkv.note_new_weights(module)
        if type(module).train is not torch.nn.Module.train:
            _clear_caches_of_eval_mode(module)
        if _runs_code_to_load(module):
            own = _AlreadyLoaded(module.state_dict(keep_vars=True))
            metadata = {"version": module._version}
            with torch.inference_mode(any(map(_is_inference, own.values()))):
                module._load_from_state_dict(own, "", metadata, False, [], [], [])
        for hook in filter(is_users, module._load_state_dict_post_hooks.values()):
            hook(module, _IncompatibleKeys([], []))


def _is_inference(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_inference()


def _runs_code_to_load(module: Any) -> bool:
    """Code that undoes a state-dict hook is not run, as that hook has not been either."""
    if overrides_saving(module.__class__) or any(map(is_users, module._state_dict_hooks.values())):
        return False
    hooks = module._load_state_dict_pre_hooks.values()
    return is_users(type(module)._load_from_state_dict) or any(map(is_users, hooks))


def _clear_caches_of_eval_mode(module: Any) -> None:
    """LeViT and its kin keep what they derive from a weight in a dict, until `train` is called."""
    for name, value in vars(module).items():
        if name.endswith("_cache") and type(value) is dict:
            value.clear()
