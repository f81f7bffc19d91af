"""The places where the plugin attaches to SGLang.

SGLang has a server process, and a scheduler process for each worker. `Endpoint` runs in the server,
and `Backend` in each scheduler. Worker 0's `ServerDriver` calls the endpoint, which calls all
backends.
"""

import sys
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.io_struct import (
    PluginWeightUpdateReqOutput,
    ReleaseMemoryOccupationReqOutput,
    RpcReqOutput,
)
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from weightsync._errors import EngineError
from weightsync._plugin.following import store_to_follow
from weightsync._sglang import planning
from weightsync._sglang.backend import Backend
from weightsync._sglang.endpoint import ROUTE, Endpoint
from weightsync._sglang.workers import HANDLER

Original = Callable[..., Any]

_HTTP_SERVER = "sglang.srt.entrypoints.http_server"
_SCHEDULER = "managers.scheduler.Scheduler"
_UPDATER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_MANAGER = "managers.tokenizer_manager.TokenizerManager"


def install() -> None:
    hooks: dict[str, Original] = {
        "model_loader.loader._initialize_model": _build_model,
        f"{_SCHEDULER}.init_memory_pools": _allocate_kv_cache,
        f"{_SCHEDULER}.handle_rpc_request": _answer_rpc,
        f"{_UPDATER}.plugin_weight_update": _answer_call,
        f"{_UPDATER}.release_memory_occupation": _release_memory,
        f"{_UPDATER}.resume_memory_occupation": _resume_memory,
        f"{_UPDATER}.begin_weight_update": _load_other_weights,
        f"{_UPDATER}.update_weights_from_disk": _load_other_weights,
        f"{_UPDATER}.update_weights_from_ipc": _load_other_weights,
        f"{_MANAGER}.__init__": _start_server,
        f"{_MANAGER}.continue_generation": _continue_generation,
        f"{_MANAGER}.plugin_weight_update": _refuse_outside_call,
        "entrypoints.server_utils.build_server_info": _describe_server,
    }
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def _build_model(original: Original, model_config: Any, *arguments: Any, **options: Any) -> Any:
    model = original(model_config, *arguments, **options)
    planning.trace(model, model_config)
    return model


def _allocate_kv_cache(original: Original, scheduler: Any) -> None:
    scheduler.weightsync = Backend(scheduler)
    original(scheduler)


def _answer_rpc(original: Original, scheduler: Any, request: Any) -> Any:
    if request.method != HANDLER:
        return original(scheduler, request)
    success, message = scheduler.weightsync.answer(request.parameters)
    return RpcReqOutput(success=success, message=message)


def _answer_call(original: Original, updater: Any, request: Any) -> Any:
    if request.handler != HANDLER:
        return original(updater, request)
    success, message = updater.scheduler.weightsync.answer(request.payload)
    return PluginWeightUpdateReqOutput(success=success, message=message)


def _release_memory(original: Original, updater: Any, request: Any) -> Any:
    backend = updater.scheduler.weightsync
    with backend.changing_memory():
        if refusal := backend.why_not_to_release(request.tags):
            return ReleaseMemoryOccupationReqOutput(success=False, message=refusal)
        return original(updater, request)


def _resume_memory(original: Original, updater: Any, request: Any) -> Any:
    with updater.scheduler.weightsync.changing_memory():
        return original(updater, request)


def _load_other_weights(original: Original, updater: Any, request: Any) -> Any:
    weights = updater.scheduler.weightsync.weights
    with weights.lock:
        answer = original(updater, request)
        if getattr(request, "selector", "") == "draft":
            return answer
        weights.are_external = True  # even a failed reload may have changed the weights
        if answer.success:
            weights.note_other_weights()
            weights.are_stale = False
        return answer


def _start_server(original: Original, manager: Any, *arguments: Any, **options: Any) -> None:
    original(manager, *arguments, **options)
    manager.weightsync = Endpoint(manager)
    if server := sys.modules.get(_HTTP_SERVER):  # SGLang's offline Engine has none
        manager.weightsync.add_route(server.app)
    if store_to_follow():
        if not server or manager.server_args.tokenizer_worker_num > 1:
            raise EngineError("WEIGHTSYNC_FOLLOW needs SGLang's server, with one tokenizer worker")
        manager.weightsync.follow_once_serving(server.app)


async def _continue_generation(original: Original, manager: Any, request: Any) -> None:
    await manager.weightsync.pause.before_user_continues()
    await original(manager, request)


async def _refuse_outside_call(original: Original, manager: Any, call: Any, *others: Any) -> Any:
    if call.handler == HANDLER:
        return PluginWeightUpdateReqOutput(success=False, message="use a weightsync.Publisher")
    return await original(manager, call, *others)


def _describe_server(original: Original, *arguments: Any, **options: Any) -> Any:
    """SGLang's Rust server describes itself too, but it lacks the plugin's route."""
    routes = sys.modules[_HTTP_SERVER].app.routes if _HTTP_SERVER in sys.modules else ()
    has_route = any(getattr(each, "path", "") == ROUTE for each in routes)
    return original(*arguments, **options) | ({"has_weightsync": True} if has_route else {})
