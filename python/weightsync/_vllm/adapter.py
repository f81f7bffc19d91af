"""An adapter for vLLM's own LoRA serving, which loads it from a folder."""

import contextlib
import functools
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.lora.peft_helper import PEFTHelper

from weightsync._engine.loaders import StagedVersion
from weightsync._errors import EngineError, Error
from weightsync._plugin.named_adapter_loader import adapter_files
from weightsync._plugin.ports import UNNAMED_ADAPTER
from weightsync._vllm.routes import Routes

NEEDS_LORA_FLAGS = (
    "merge=False with no serve_as needs vLLM's LoRA serving. Start it with "
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora --max-lora-rank RANK"
)


def require_lora_flags(config: Any) -> None:
    if config.lora_config is None or not envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
        raise EngineError(NEEDS_LORA_FLAGS)


class Adapter:
    """An adapter in a temporary folder, whose tensors stay in memory. Both end with this object."""

    def __init__(self, version: StagedVersion) -> None:
        config, tensors = adapter_files(version, "vLLM", PEFTHelper.__annotations__)
        self._folder = tempfile.TemporaryDirectory(prefix="weightsync-")
        Path(self._folder.name, "adapter_config.json").write_text(config, encoding="utf-8")
        descriptor = os.memfd_create("weightsync-adapter")
        weakref.finalize(self, os.close, descriptor)
        in_memory = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
        in_memory.write_bytes(tensors)
        Path(self._folder.name, "adapter_model.safetensors").symlink_to(in_memory)

    @property
    def path(self) -> str:
        return self._folder.name

    def test_load(self, routes: Routes) -> None:
        """Loads and unloads the adapter, as vLLM checks limits such as the rank only on a load."""
        routes.post("/v1/load_lora_adapter", _request(f"{UNNAMED_ADAPTER}-staged", self.path))
        routes.post("/v1/unload_lora_adapter", {"lora_name": f"{UNNAMED_ADAPTER}-staged"})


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
        routes.post("/v1/load_lora_adapter", _request(UNNAMED_ADAPTER, str(link)), seconds)

    def withdraw(self, routes: Routes) -> None:
        """Unloads the adapter and aborts all requests, before merged weights are loaded.

        A waiting request would otherwise apply the adapter to weights that already include it.
        """
        if not self._is_served:
            return
        with contextlib.suppress(Error):  # the user may have unloaded it
            routes.post("/v1/unload_lora_adapter", {"lora_name": UNNAMED_ADAPTER})
        routes.post("/abort_requests", {})
        self._is_served = False


def _request(name: str, path: str) -> dict[str, Any]:
    return {"lora_name": name, "lora_path": path, "load_inplace": True}
