"""The loader of an adapter that a publisher serves under a name of its own, with `serve_as`."""

import json
import re
from collections.abc import Container

from safetensors.torch import save

from weightsync._engine.loaders import Loader, StagedVersion
from weightsync._errors import EngineError, Mismatch
from weightsync._native import Deadline, InFlight
from weightsync._plugin.served_base import ServedBase

_FACTOR = re.compile(r"\.lora_([AB]\.weight|embedding_[AB])$")


class NamedAdapterLoader(Loader):
    """Runs in worker 0, on the threads of this adapter's own receiver. It pauses nothing."""

    def __init__(self, name: str, base: ServedBase) -> None:
        super().__init__(base.manifest)
        self.config, self._name, self._base = base.config, name, base
        self._aborts = False

    def stage(self, version: StagedVersion) -> None:
        if version.adapter is None:
            raise EngineError("serve_as is for an adapter. Publish it with merge=False")
        self._base.require_base_of_adapter(self.digests)
        self._base.driver.stage_adapter(self._name, version)

    def pause(self, in_flight: InFlight, deadline: Deadline) -> None:
        self._aborts = in_flight == InFlight.ABORT

    def load(self, step: int, seconds: float) -> None:
        with self._base.serving_adapter(self._name, self.digests):
            self._base.driver.commit_adapter(self._name, self._aborts)


def adapter_files(version: StagedVersion, engine: str, known: Container[str]) -> tuple[str, bytes]:
    """Returns PEFT's config and safetensors. `known` has the settings that the engine reads."""
    assert version.adapter is not None
    config, stored_names = version.adapter
    for setting in ("rank_pattern", "alpha_pattern", "use_rslora"):
        if json.loads(config).get(setting) and setting not in known:
            raise Mismatch(f"this {engine} would ignore the adapter's {setting}. Merge it")
    kept, tensors = set(version.kept), {}
    for i, tensor in enumerate(version.tensors()):
        for name in () if i in kept else version.manifest[i].names:
            if not _FACTOR.search(name):  # the engine would silently ignore some such tensors
                raise Mismatch(f"{engine}'s LoRA serving has no place for {name}. Merge it")
            tensors[stored_names[name]] = tensor.clone()
    return config, save(tensors)
