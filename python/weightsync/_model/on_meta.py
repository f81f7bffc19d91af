"""Builds a model from its config on the meta device, to see what its class would create."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from weightsync._model.module_kinds import library_of, own_class


class _DefaultDtype(TorchFunctionMode):
    """Changes the default dtype. Unlike torch.set_default_dtype, it affects only this thread."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(result, "dtype", None) is not torch.float32 or func is torch.Tensor.float:
            return result
        given = tree_leaves((args, kwargs))
        is_asked = any(getattr(each, "dtype", each) is torch.float32 for each in given)
        return result if is_asked else result.to(self._dtype)


def built_from(config: Any, cls: Any) -> Any:
    """Builds a transformers or diffusers model, and leaves the random generators unchanged."""
    with torch.random.fork_rng(devices=()), torch.device("meta"):
        return cls.from_config(config) if isinstance(config, dict) else cls(copy.deepcopy(config))


def built_on_meta(model: Any, dtype: torch.dtype) -> Any:
    """Builds `model`'s class in this dtype. Returns None if that needs more than the config."""
    cls = own_class(type(model))
    # Use transformers' own class, as a user's subclass may download or allocate.
    cls = next((c for c in cls.__mro__ if c.__module__.startswith("transformers.models.")), cls)
    if library_of(cls) not in ("transformers", "transformers_modules"):
        return None
    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
        if part is not None:
            vars(part).update({key: None for key in ("dtype", "torch_dtype") if key in vars(part)})
    try:
        with warnings.catch_warnings(), _DefaultDtype(dtype):
            warnings.simplefilter("ignore")
            return built_from(config, cls)
    except Exception:  # a constructor may raise anything
        return None
