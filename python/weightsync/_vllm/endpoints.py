"""vLLM's endpoint plugin, which lets weightsync work without vLLM's dev mode.

Dev mode lets whoever reaches vLLM's port replace its weights. This plugin adds only the dev routes
that worker 0 calls, and admits only worker 0 to them. Anyone else may just ask for the port.
With or without dev mode, it adds worker 0's route for named adapters.
"""

import asyncio
import importlib
import json
import logging
import secrets
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from vllm import envs

from weightsync._errors import EngineError
from weightsync._plugin import following
from weightsync._plugin.receivers import refusal_of
from weightsync._vllm.adapter_table import AdapterTable
from weightsync._vllm.routes import ADAPTERS_ROUTE

_DEV_ROUTERS = ("rl.online", "serve.dev.cache", "serve.dev.sleep")
_DEV_ROUTES = (
    *("/is_paused", "/pause", "/sleep", "/wake_up", "/abort_requests", "/update_weight_version"),
    *("/reset_prefix_cache", "/reset_encoder_cache"),
)
_PARALLEL = ("size", "size_local", "hybrid_lb", "external_lb")
_LONGEST_REQUEST = 4096  # bytes, from anyone but worker 0


class Endpoints:
    name = "weightsync"
    required_tasks = None

    def __init__(self) -> None:
        self._secret = b""  # worker 0's, once it has presented it
        self._is_chosen = False
        self._opening: asyncio.Task[None] | None = None

    def attach_router(self, app: FastAPI) -> None:
        chosen = getattr(app.state.args, "weight_transfer_config", None)
        self._is_chosen = getattr(chosen, "backend", None) == "weightsync"
        if not self._is_chosen:
            if following.store_to_follow():
                raise EngineError(
                    "WEIGHTSYNC_FOLLOW needs --weight-transfer-config "
                    """'{"backend": "weightsync"}'"""
                )
            return
        guard = [Depends(self._require_worker)]
        app.post(ADAPTERS_ROUTE, dependencies=guard, include_in_schema=False)(self._call_adapters)
        if envs.VLLM_SERVER_DEV_MODE:
            return
        guarded = APIRouter()
        for name in _DEV_ROUTERS:
            router = importlib.import_module(f"vllm.entrypoints.{name}.api_router").router
            guarded.routes += [route for route in router.routes if route.path in _DEV_ROUTES]
        app.include_router(guarded, dependencies=guard, include_in_schema=False)
        app.get("/server_info", include_in_schema=False)(_describe)
        app.post("/collective_rpc", include_in_schema=False)(self._call_workers)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        self._adapters = AdapterTable(state)
        if self._is_chosen and following.store_to_follow():
            key = (args.api_key or [envs.VLLM_API_KEY])[0]
            own = {"url": _own_url(args), "token": f"Bearer {key}" if key else ""}

            async def listen(request: dict[str, Any]) -> Any:
                return (await _call_in_workers(engine_client, request | own))[0]

            log = logging.getLogger("vllm.weightsync")
            self._opening = asyncio.create_task(following.open_receivers(listen, log))

    async def stop(self, state: Any) -> None:
        if self._opening is not None:
            self._opening.cancel()

    async def _call_adapters(self, request: Request) -> dict[str, Any]:
        try:
            return await self._adapters.answer(await request.json())
        except Exception as error:
            return {"error": str(error)}

    async def _is_worker(self, request: Request) -> bool:
        """vLLM may have several API servers, so each of them learns the secret from worker 0."""
        given = _bearer_of(request)
        if given and not self._secret:
            answers = await _ask_workers(request, {"call": "is_secret", "secret": given})
            self._secret = given.encode() if answers[0].get("is_secret") else self._secret
        return bool(given) and secrets.compare_digest(given.encode(), self._secret)

    async def _require_worker(self, request: Request) -> None:
        if not await self._is_worker(request):
            raise HTTPException(404, "Not Found")

    async def _call_workers(self, request: Request) -> dict[str, Any]:
        if await self._is_worker(request):
            return {"results": await _ask_workers(request, await _call_in(request))}
        _require_admitted(request)
        size = request.headers.get("content-length", "")
        if not size.isdecimal() or int(size) > _LONGEST_REQUEST:
            raise HTTPException(413, "the request is too large, or does not state its size")
        call = await _call_in(request)
        if call.get("call") != "listen":
            raise HTTPException(404, "Not Found")
        # Worker 0 will send its secret to this URL, so the caller must not choose it.
        call["url"] = _url_of(*request.scope["server"])
        return {"results": (await _ask_workers(request, call))[:1]}


async def _describe(request: Request) -> dict[str, Any]:
    """Has those parts of dev mode's answer that a trainer and worker 0 read."""
    parallel = request.app.state.vllm_config.parallel_config
    names = "world_size", *(f"data_parallel_{each}" for each in _PARALLEL)
    config = {"parallel_config": {name: getattr(parallel, name) for name in names}}
    return {"vllm_config": config | {"weight_transfer_config": {"backend": "weightsync"}}}


def _own_url(args: Any) -> str:
    if args.uds or args.ssl_certfile or not args.port:
        raise EngineError("WEIGHTSYNC_FOLLOW needs vLLM to listen on a fixed port, with plain HTTP")
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(args.host or "", args.host)
    return _url_of(host, args.port)


def _url_of(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _require_admitted(request: Request) -> None:
    keys = request.app.state.args.api_key or [envs.VLLM_API_KEY]
    if refusal := refusal_of("vLLM", _bearer_of(request), request.scope["client"][0], keys):
        raise HTTPException(*refusal)


def _bearer_of(request: Request) -> str:
    return str(request.headers.get("authorization", "").removeprefix("Bearer "))


async def _call_in(request: Request) -> dict[str, Any]:
    try:
        body = await request.json()
        call = json.loads(body["args"][0]) if body["method"] == "weightsync" else None
    except (ValueError, LookupError, TypeError, RecursionError):
        call = None
    if not isinstance(call, dict):
        raise HTTPException(404, "Not Found")
    return call


async def _ask_workers(request: Request, call: dict[str, Any]) -> Any:
    return await _call_in_workers(request.app.state.engine_client, call)


async def _call_in_workers(client: Any, call: dict[str, Any]) -> Any:
    return await client.collective_rpc(method="weightsync", args=(json.dumps(call),))
