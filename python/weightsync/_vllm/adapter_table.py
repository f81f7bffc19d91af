"""Runs in vLLM's API server, and points each adapter's name at its latest version.

vLLM's own route replaces an adapter under the requests that are using it. Here each version gets
an id and a path of its own. So a running request keeps its version, and the prefix cache, whose
keys include the path, needs no clearing.
"""

import types
import weakref
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.v1.core import kv_cache_utils

from weightsync._errors import EngineError


class _AdapterVersion(LoRARequest, weakref=True):  # type: ignore[misc, call-arg]
    """Each request holds its adapter's LoRARequest, so a version is in use while that lives."""


class AdapterTable:
    """Its methods run on the server's event loop. `state` is that of vLLM's application."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._staged: dict[str, _AdapterVersion] = {}
        self._versions = weakref.WeakValueDictionary[str, _AdapterVersion]()  # by path

    async def answer(self, call: dict[str, Any]) -> dict[str, Any]:
        """Returns the paths of the versions that are still in use."""
        name, models = call["name"], self._state.openai_serving_models
        match call["call"]:
            case "check":
                self._require_usable(name)
            case "stage":
                version = _AdapterVersion(name, models.lora_id_counter.inc(1), call["path"])
                self._versions[call["path"]] = self._staged[name] = version
                if not await self._state.engine_client.add_lora(version):
                    raise EngineError("vLLM has not loaded the adapter")
            case "commit":
                models.lora_requests[name] = self._staged.pop(name)
                if call["aborts"]:
                    await self._abort_requests_for(name)
            case "withdraw":
                models.lora_requests.pop(name, None)
                await self._abort_requests_for(name)
        return {"in_use": list(self._versions)}

    async def _abort_requests_for(self, name: str) -> None:
        client = self._state.engine_client
        states = client.output_processor.request_states
        await client.abort([key for key, each in states.items() if each.lora_name == name], True)

    def _require_usable(self, name: str) -> None:
        config = self._state.vllm_config
        if config.lora_config is None:
            raise EngineError("serve_as needs vLLM's --enable-lora and --max-lora-rank RANK")
        if config.parallel_config._api_process_count > 1:
            raise EngineError(
                "serve_as needs --api-server-count 1, as each API server lists its own adapters"
            )
        if self._state.openai_serving_models.is_base_model(name):
            raise EngineError(f"vLLM's base model has the name {name!r}. Choose another serve_as")
        request = types.SimpleNamespace(lora_request=LoRARequest("name", 1, "its path"))
        if "its path" not in str(kv_cache_utils._gen_lora_extra_hash_keys(request)):
            raise EngineError(
                "this vLLM's prefix cache cannot tell two versions of an adapter apart. Upgrade it"
            )
