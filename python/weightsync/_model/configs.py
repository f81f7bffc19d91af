"""A model's config, in the form that sync/model/model_config.h compares."""

import contextlib
import copy
import functools
import inspect
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from weightsync import _native
from weightsync._errors import Error
from weightsync._model.module_kinds import derives, own_class

# transformers' masks and caches read these settings, even if a model's class does not declare them.
_READ_BY_ALL = {"is_causal": True, "sliding_window": None, "attention_chunk_size": None}

# Builds a config from the given settings, as its class would, and returns all of its settings.
Remake = Callable[[dict[str, Any]], Any]


def checked_names(given: object) -> list[str]:
    """Checks an `ignore_config` option."""
    names = [given] if isinstance(given, str) else given
    if isinstance(names, Iterable) and not isinstance(names, Mapping):
        names = list(names)
        if all(isinstance(name, str) and name for name in names):
            return names
    raise Error(f"ignore_config must be a list of the names of settings, not {given!r}")


def _is_config(value: object) -> bool:
    """Whether this is a transformers config. The class name also exists in transformers 4."""
    return derives(type(value), "transformers.configuration_utils", "PretrainedConfig")


def config_of(module: Any) -> Any:
    """Returns the module's transformers or diffusers config, or None."""
    if derives(type(module), "diffusers.configuration_utils", "ConfigMixin"):
        return module.config
    config = getattr(module, "__dict__", {}).get("config")
    return config if _is_config(config) else None


def outermost_configs(modules: Mapping[str, Any]) -> dict[str, Any]:
    """Returns, by prefix, the modules that have a config and are not inside another such module."""
    found: dict[str, Any] = {}
    for prefix, module in modules.items():
        if not prefix.startswith(tuple(found)) and config_of(module) is not None:
            found[prefix] = module
    return found


def owner_of(function: object) -> dict[str, Any]:
    """Returns `outermost_configs` of the model behind a method such as `model.state_dict`."""
    owner = getattr(function, "__self__", None)
    if not isinstance(owner, torch.nn.Module):
        return {}
    return outermost_configs({f"{name}." * bool(name): m for name, m in owner.named_modules()})


def native_config(config: Any) -> _native.Config:
    """Converts a transformers config, for an engine whose module weightsync does not see."""
    return _native.Config(json.dumps(settings_of(config), default=_as_json))


class ConfigReader:
    """Reads a model's config, and caches the result until the config changes."""

    def __init__(self, ignored: Iterable[str] = ()) -> None:
        self.ignored = list(ignored)
        self._last: tuple[object, _native.Config] | None = None

    def read(
        self, owners: Mapping[str, Any], state: Mapping[str, str] | None, has_sources: bool = False
    ) -> _native.Config:
        """`state` holds ModuleState's summaries, or is None for a model that is only tensors."""
        configs = {prefix[:-1]: config_of(module) for prefix, module in owners.items()}
        key = _cache_key(configs), state, has_sources
        if self._last is None or self._last[0] != key:
            settings = {name: settings_of(config) for name, config in configs.items()}
            for prefix, module in owners.items():  # the config names the class that saved it
                settings[prefix[:-1]]["architectures"] = [own_class(type(module)).__name__]
            whole: dict[str, Any] = (
                next(iter(settings.values())) if len(settings) == 1 else settings
            )
            whole["_ignored"] = self.ignored
            if has_sources:
                whole["_has_sources"] = True
            if state is not None:
                whole["_state"] = state
            self._last = key, _native.Config(json.dumps(whole, default=_as_json))
        return self._last[1]


def _cache_key(value: Any) -> object:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [*map(_cache_key, value)]
    if isinstance(value, dict) or _is_config(value):
        items = value if isinstance(value, dict) else vars(value)
        return {key: _cache_key(each) for key, each in items.items()}
    return id(value)


def _as_json(value: Any) -> object:
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def settings_of(config: Any, remake: Remake | None = None) -> dict[str, Any]:
    """Returns a config's settings, with their defaults and aliases.

    `remake` is given for a nested config, whose settings the outer config may change.
    """
    if not _is_config(config):
        return dict(config)
    given = config.to_dict()
    remake = remake or functools.partial(_remade, type(config))
    settings = dict(given)
    for name, part in vars(config).items():
        if _is_config(part):
            settings[name] = settings_of(part, functools.partial(_nested, remake, given, name))
    defaults, derived = _defaults_of(type(config), given, remake)
    return settings | {"_defaults": defaults, "_derived": derived, "_aliases": config.attribute_map}


def _remade(cls: type, settings: dict[str, Any]) -> Any:
    own = {key: value for key, value in settings.items() if key != "model_type"}
    return cls(**copy.deepcopy(own)).to_dict()


def _nested(remake: Remake, outer: dict[str, Any], name: str, settings: dict[str, Any]) -> Any:
    return remake(outer | {name: settings})[name]


def _defaults_of(
    cls: type, given: dict[str, Any], remake: Remake
) -> tuple[dict[str, Any], list[str]]:
    """Returns each setting's value when a file omits it, and the names of derived settings."""
    declared: dict[str, Any] = {
        name: value for name, value in _READ_BY_ALL.items() if not hasattr(cls, name)
    }
    for name, parameter in inspect.signature(cls).parameters.items():
        if isinstance(parameter.default, str | int | float | list | tuple | None):
            declared[name] = parameter.default
    defaults, derived = dict(declared), []
    for name, default in declared.items():
        if name not in given or (default is None) == (given[name] is None):
            continue
        del defaults[name]
        if name.endswith(("_config", "dtype", "_token_id", "_version", "label", "label2id")):
            continue
        # A config class may raise anything when a setting is missing.
        with contextlib.suppress(Exception), _quiet():
            defaults[name] = remake({k: v for k, v in given.items() if k != name}).get(name)
            if default is None and defaults[name] is not None:
                derived.append(name)
    return defaults, derived


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers, which would repeat its warnings about the config."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
