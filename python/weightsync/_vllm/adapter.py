"""An adapter for vLLM's own LoRA serving, which loads it from a folder."""

import contextlib
import functools
import json
import os
import re
import tempfile
import weakref
from pathlib import Path
from typing import Any

from safetensors.torch import save
from vllm import envs
from vllm.lora.peft_helper import PEFTHelper

from weightsync._engine.loaders import StagedVersion
from weightsync._errors import EngineError, Error, Mismatch
from weightsync._vllm.routes import Routes

DEFAULT_NAME = "weightsync"  # requests select the adapter by this model name
_FACTOR = re.compile(r"\.lora_([AB]\.weight|embedding_[AB])$")


NEEDS_LORA_FLAGS = (
    "merge=False needs vLLM's LoRA serving. Start it with "
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora --max-lora-rank RANK"
)


def require_lora_flags(config: Any) -> None:
    if config.lora_config is None or not envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
        raise EngineError(NEEDS_LORA_FLAGS)


class Adapter:
    """An adapter in a temporary folder, whose tensors stay in memory. Both end with this object."""

    def __init__(self, version: StagedVersion, config: str, stored_names: dict[str, str]) -> None:
        for setting in ("rank_pattern", "alpha_pattern"):
            if json.loads(config).get(setting) and setting not in PEFTHelper.__annotations__:
                raise Mismatch(f"this vLLM would ignore the adapter's {setting}. Merge it")
        kept, tensors = set(version.kept), {}
        for i, tensor in enumerate(version.tensors()):
            for name in () if i in kept else version.manifest[i].names:
                if not _FACTOR.search(name):  # vLLM would silently ignore some such tensors
                    raise Mismatch(f"vLLM's LoRA serving has no place for {name}. Merge it")
                tensors[stored_names[name]] = tensor.clone()
        self._folder = tempfile.TemporaryDirectory(prefix="weightsync-")
        Path(self._folder.name, "adapter_config.json").write_text(config, encoding="utf-8")
        descriptor = os.memfd_create("weightsync-adapter")
        weakref.finalize(self, os.close, descriptor)
        in_memory = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        in_memory.write_bytes(save(tensors))
        Path(self._folder.name, "adapter_model.safetensors").symlink_to(in_memory)

    @property
    def path(self) -> str:
        return self._folder.name

    def test_load(self, routes: Routes) -> None:
        """Loads and unloads the adapter, as vLLM checks limits such as the rank only on a load."""
        routes.post("/v1/load_lora_adapter", _request(f"{DEFAULT_NAME}-staged", self.path))
        routes.post("/v1/unload_lora_adapter", {"lora_name": f"{DEFAULT_NAME}-staged"})


class LoraServing:
    """Serves each new adapter through the same symlink.

    A request remembers its adapter's path, and vLLM may load the adapter from there again. So the
    path must stay the same from one version to the next.
    """

    def __init__(self) -> None:
        self._adapter: Adapter | None = None
        self._is_served = False

    @functools.cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="weightsync-")

    def serve(self, adapter: Adapter, routes: Routes, seconds: float) -> None:
        link = Path(self._folder.name, "adapter")
        link.unlink(missing_ok=True)
        link.symlink_to(adapter.path)
        self._adapter, self._is_served = adapter, True
        routes.post("/v1/load_lora_adapter", _request(DEFAULT_NAME, str(link)), seconds)

    def withdraw(self, routes: Routes) -> None:
        """Unloads the adapter and aborts all requests, before merged weights are loaded.

        A waiting request would otherwise apply the adapter to weights that already include it.
        """
        if not self._is_served:
            return
        with contextlib.suppress(Error):  # the user may have unloaded it
            routes.post("/v1/unload_lora_adapter", {"lora_name": DEFAULT_NAME})
        routes.post("/abort_requests", {})
        self._is_served = False


def _request(name: str, path: str) -> dict[str, Any]:
    return {"lora_name": name, "lora_path": path, "load_inplace": True}
