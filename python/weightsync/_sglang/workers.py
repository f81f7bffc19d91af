"""Calls from SGLang's server process to the plugin in all of its workers."""

import asyncio
import json
from typing import Any

from sglang.srt.managers.io_struct import PluginWeightUpdateReqInput, RpcReqInput

from weightsync._errors import EngineError

HANDLER = "weightsync"


async def ask_workers(manager: Any, call: dict[str, Any]) -> list[Any]:
    """Returns each data-parallel group's answer. Later pipeline stages are not waited for."""
    request = PluginWeightUpdateReqInput(handler=HANDLER, payload=call)
    return await _ask(manager, manager.plugin_weight_update_communicator, request)


async def ask_all_stages(manager: Any, call: dict[str, Any]) -> None:
    """Waits for every pipeline stage. SGLang allows that only while no batch is running."""
    await _ask(manager, manager.rpc_communicator, RpcReqInput(method=HANDLER, parameters=call))


async def _ask(manager: Any, communicator: Any, request: Any) -> list[Any]:
    """A cancelled call must still take its answers, or the next call would get them."""
    manager.auto_create_handle_loop()
    answers = await asyncio.shield(communicator(request))
    for each in answers:
        if not each.success:
            raise EngineError(each.message)
    return [json.loads(each.message) for each in answers]
