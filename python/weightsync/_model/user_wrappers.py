"""Support for users' own modules that wrap a layer."""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from weightsync._errors import CheckpointError, Error, require_utf8

_LARGEST_SIDECAR = 64 << 20


@dataclasses.dataclass(frozen=True)
class Wrapper:
    """Declares that modules of class `cls` wrap their child `inner`, which takes their name.

    A wrapper that changes what its layer computes also needs `sidecar`, `settings` and `wrap`.
    """

    cls: type[torch.nn.Module]
    _: dataclasses.KW_ONLY
    inner: str
    sidecar: str | None = None
    """The name of a JSON file in each checkpoint, which maps layers' names to their settings."""
    settings: Callable[[Any], Any] | None = None
    """Returns the JSON-serialisable settings that are needed to build a wrapper module again."""
    wrap: Callable[[Any, Any], torch.nn.Module] | None = None
    """Builds a wrapper module from its layer and its settings."""

    def __post_init__(self) -> None:
        if not (isinstance(self.cls, type) and issubclass(self.cls, torch.nn.Module)):
            raise Error(f"a Wrapper needs a class of module, not {self.cls!r}")
        if not isinstance(self.inner, str):
            raise Error(f"inner must be the name of a child, not {self.inner!r}")
        if (self.sidecar, self.settings, self.wrap) == (None, None, None):
            return
        if not (isinstance(self.sidecar, str) and callable(self.settings) and callable(self.wrap)):
            raise Error("a Wrapper needs all of sidecar, settings and wrap, or none of them")
        name = self.sidecar
        if PurePosixPath(name).name != name or not name.endswith(".json") or "\0" in name:
            raise Error(f"sidecar must be a file's name that ends in .json, not {name!r}")
        require_utf8("sidecar", name)

    def restore(self, model: torch.nn.Module, folder: str | os.PathLike[str]) -> torch.nn.Module:
        """Wraps the model's layers as they were when the checkpoint was saved, and returns it."""
        if self.sidecar is None or self.wrap is None:
            raise Error("this Wrapper has no sidecar to restore from")
        path = Path(folder, self.sidecar)
        layers, wrapped = _read_sidecar(path), {}
        if (
            layers
            and Path(folder, "adapter_config.json").exists()
            and hasattr(model, "peft_config")
        ):
            raise Error(
                f"the adapter in {folder} belongs on the wrapped model. Restore the wrappers on "
                "the base model first, and then load the adapter"
            )
        for name, settings in layers.items():
            try:
                layer = model.get_submodule(name)
            except AttributeError:
                raise CheckpointError(f"{path} names {name!r}, which the model lacks") from None
            if isinstance(layer, self.cls):
                raise Error(f"{name} is wrapped in a {self.cls.__name__} already")
            try:
                wrapped[name] = self.wrap(layer, settings)
            except Exception as error:  # the user's function may raise anything
                raise CheckpointError(
                    f"{path} has settings for {name} that fail: {error}"
                ) from error
        for name, wrapper in sorted(wrapped.items(), reverse=True):  # from the inside out
            if not name:
                return wrapper
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, wrapper)
        return model


def sidecar_entry_of(wrapper: Wrapper, module: torch.nn.Module, name: str) -> list[Any]:
    """Returns the sidecar's file name, and this module's settings to store in it."""
    assert wrapper.settings is not None
    settings = wrapper.settings(module)
    try:
        json.dumps(settings, allow_nan=False, sort_keys=True)
    except (TypeError, ValueError) as error:
        raise Error(f"the settings of {name} cannot be saved as JSON: {error}") from None
    return [wrapper.sidecar, settings]


def _read_sidecar(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file():
            raise ValueError("it is not a regular file" if path.exists() else _why_absent(path))
        if path.stat().st_size > _LARGEST_SIDECAR:
            raise ValueError(f"it is larger than the limit of {_LARGEST_SIDECAR >> 20} MiB")
        layers = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    if not isinstance(layers, dict):
        raise CheckpointError(f"{path} must hold an object with each layer's settings")
    return layers


def _why_absent(path: Path) -> str:
    if not path.parent.is_dir():
        return f"there is no folder {path.parent}"
    return "the file does not exist. Was the checkpoint saved with this Wrapper in wrappers=?"
