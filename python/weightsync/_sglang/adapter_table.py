"""Runs in SGLang's server process, and points each adapter's name at its latest version.

SGLang's own routes unload an adapter before they load the next, and requests fail in between. Here
each version gets an ID of its own. So a running request keeps its version, and the radix cache,
whose keys include the ID, needs no flush.
"""

import asyncio
from typing import Any

from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.io_struct import TENSOR_LORA_PATH
from sglang.srt.runtime_context import get_context, get_parallel

from weightsync._errors import EngineError
from weightsync._sglang.workers import ask_workers


class AdapterTable:
    """Its methods run on the server's event loop."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._staged: dict[str, Any] = {}  # SGLang's LoRARefs, by name
        self._unloading: set[asyncio.Task[None]] = set()

    def check(self, name: str) -> None:
        if not self._manager.enable_lora:
            raise EngineError(
                "serve_as needs SGLang's --enable-lora --max-lora-rank RANK "
                "--lora-target-modules all"
            )
        if get_context().config_leaf("pp_size") > 1:
            raise EngineError(
                "SGLang does not report whether later pipeline stages load an adapter"
            )
        if name != name.strip():
            raise EngineError("SGLang strips the spaces around an adapter's name. Choose another")

    async def stage(self, name: str, config: str, tensors: bytes) -> None:
        if name in self._staged:  # a version that was never committed
            await self._ask("unload_adapter", self._staged.pop(name))
        # With data-parallel attention, SGLang takes only adapters that stay on the GPU.
        is_pinned = get_parallel().attn_dp_enabled
        version = LoRARef(lora_name=name, lora_path=TENSOR_LORA_PATH, pinned=is_pinned)
        self._staged[name] = version
        await self._ask("load_adapter", version, config=config, tensors=tensors)

    async def commit(self, name: str, aborts: bool) -> None:
        await self._replace(name, self._staged.pop(name), aborts)

    async def withdraw(self, name: str) -> None:
        await self._replace(name, None, aborts=True)

    async def _replace(self, name: str, new: Any, aborts: bool) -> None:
        manager, registry = self._manager, self._manager.lora_registry
        async with registry._registry_lock.writer_lock:  # no request finds the name missing
            old = registry._registry.pop(name, None)
            manager.lora_ref_cache.pop(name, None)
            if new is not None:
                manager.lora_ref_cache[name] = registry._register_adapter(new)
        if old is None:
            return
        for request, state in list(manager.rid_to_state.items()) if aborts else ():
            if getattr(state.obj, "lora_id", None) == old.lora_id:
                manager.abort_request(request)
        self._unloading.add(task := asyncio.create_task(self._unload_when_unused(old)))
        task.add_done_callback(self._unloading.discard)

    async def _unload_when_unused(self, version: Any) -> None:
        await self._manager.lora_registry.wait_for_unload(version.lora_id)
        await self._ask("unload_adapter", version)

    async def _ask(self, call: str, version: Any, **arguments: object) -> None:
        named = {"call": call, "id": version.lora_id, "is_pinned": bool(version.pinned)}
        await ask_workers(self._manager, named | arguments)
