"""Tells an engine's model that it has new weights, as `load_state_dict` would."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.modules.module import _IncompatibleKeys

from weightsync._model import rwkv
from weightsync._model.state_dict_hooks import is_user_code, overrides_saving


class _AlreadyLoaded(dict[str, Any]):
    """A state dict of the module's own tensors, so that loading it copies nothing.

    It ignores assignments, so that a hook cannot replace a tensor.
    """

    def __setitem__(self, name: str, value: Any) -> None:
        pass


def bump_versions(tensors: Iterable[torch.Tensor]) -> None:
    """Increments autograd's version counters, so that caches keyed on them are seen as stale."""
    torch.autograd.graph.increment_version(tensors)


@functools.lru_cache(maxsize=1024)
def _class_listens(cls: type[torch.nn.Module]) -> bool:
    return (
        cls.train is not torch.nn.Module.train
        or is_user_code(cls._load_from_state_dict)
        or rwkv.rescales(cls)
    )


def listeners_among(modules: Mapping[str, Any]) -> list[Any]:
    """Returns the modules that `notify` has work for, children first."""
    return [
        module
        for module in reversed(list(modules.values()))
        if _class_listens(module.__class__)
        or module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
    ]


def notify(modules: list[Any]) -> None:
    """Clears the modules' caches, and runs the code that users have added to `load_state_dict`."""
    for module in modules:
        rwkv.note_new_weights(module)
        if type(module).train is not torch.nn.Module.train:
            _clear_caches_of_eval_mode(module)
        if _runs_code_to_load(module):
            own = _AlreadyLoaded(module.state_dict(keep_vars=True))
            metadata = {"version": module._version}
            with torch.inference_mode(any(map(_is_inference, own.values()))):
                module._load_from_state_dict(own, "", metadata, False, [], [], [])
        for hook in filter(is_user_code, module._load_state_dict_post_hooks.values()):
            hook(module, _IncompatibleKeys([], []))


def _is_inference(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_inference()


def _runs_code_to_load(module: Any) -> bool:
    """Whether the module has a user's loading code that should run after a swap.

    If the module also customises saving, its loading code undoes that. Such code is skipped,
    because the saving code has not run either.
    """
    if overrides_saving(module.__class__) or any(
        map(is_user_code, module._state_dict_hooks.values())
    ):
        return False
    hooks = module._load_state_dict_pre_hooks.values()
    return is_user_code(type(module)._load_from_state_dict) or any(map(is_user_code, hooks))


def _clear_caches_of_eval_mode(module: Any) -> None:
    """LeViT and others cache values derived from a weight in a dict, until `train` is called."""
    for name, value in vars(module).items():
        if name.endswith("_cache") and type(value) is dict:
            value.clear()
