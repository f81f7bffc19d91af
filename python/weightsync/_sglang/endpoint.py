"""The part of the plugin that runs in SGLang's server process.

It adds one route, on which a caller may only ask for the plugin's port. All that changes SGLang is
behind a Unix socket, which admits only SGLang's own user.
"""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import socket
import struct
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from fastapi import Request
from fastapi.responses import JSONResponse
from sglang.srt.runtime_context import get_serving

from weightsync._errors import Error
from weightsync._plugin import following
from weightsync._plugin.receivers import refusal_of
from weightsync._sglang.adapter_table import AdapterTable
from weightsync._sglang.pause import Pause
from weightsync._sglang.server_driver import LENGTH, framed
from weightsync._sglang.workers import ask_workers

ROUTE = "/weightsync"

_LONGEST_REQUEST = 4096  # bytes, on the route
_FIELDS = {"is_local": bool, "publishes": bool, "serve_as": str, "name": str}  # of that request
_CREDENTIALS = struct.Struct("iII")  # a process, a user and a group


class Endpoint:
    """Its methods run on the server's event loop."""

    def __init__(self, manager: Any) -> None:
        self._manager, self.pause, self._adapters = manager, Pause(manager), AdapterTable(manager)
        self._socket = f"weightsync-{secrets.token_hex(16)}"  # an abstract name
        self._listening: asyncio.Task[asyncio.Server] | None = None

    def add_route(self, app: Any) -> None:
        app.post(ROUTE, include_in_schema=False)(self._listen)

    def follow_once_serving(self, app: Any) -> None:
        sglangs_own = app.router.lifespan_context

        async def open_receivers() -> None:
            while self._manager.server_status.name == "Starting":  # a swap may abort the warm-up
                await asyncio.sleep(0.2)
            await following.open_receivers(self._ask_for_port, logging.getLogger("sglang"))

        @contextlib.asynccontextmanager
        async def lifespan(app: Any) -> AsyncIterator[Any]:
            async with sglangs_own(app) as state:
                opening = asyncio.create_task(open_receivers())
                try:
                    yield state
                finally:
                    opening.cancel()

        app.router.lifespan_context = lifespan

    async def _listen(self, request: Request) -> JSONResponse:
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        keys = [get_serving().api_key or get_serving().admin_api_key]
        if refusal := refusal_of("SGLang", given, request.scope["client"][0], keys):
            return JSONResponse({"error": refusal[1]}, refusal[0])
        size = request.headers.get("content-length", "")
        if not size.isdecimal() or int(size) > _LONGEST_REQUEST:
            return JSONResponse({"error": "the request is too large, or has no length"}, 413)
        try:
            body = json.loads(await request.body())
            call = {name: kind(body[name]) for name, kind in _FIELDS.items()}
        except (ValueError, LookupError, TypeError, RecursionError):
            return JSONResponse({"error": f"the request needs {', '.join(_FIELDS)}"}, 400)
        try:
            return JSONResponse(await self._ask_for_port(call))
        except Error as error:
            return JSONResponse({"error": {"type": "EngineError", "message": str(error)}})

    async def _ask_for_port(self, request: dict[str, Any]) -> Any:
        if self._listening is None:
            starting = asyncio.start_unix_server(self._serve, f"\0{self._socket}")
            self._listening = asyncio.create_task(starting)
        await self._listening
        call = request | {"call": "listen", "socket": self._socket}
        return next(filter(None, await ask_workers(self._manager, call)))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answers one call from worker 0."""
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            peer = writer.get_extra_info("socket").getsockopt(
                socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
            )
            if _CREDENTIALS.unpack(peer)[1] != os.geteuid():
                return
            (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
            call = msgspec.msgpack.decode(await reader.readexactly(size))
            try:
                answer = {"value": await self._answer(call.pop("call"), call)}
            except Exception as error:
                answer = {"error": str(error) or repr(error)}
            writer.write(framed(answer))
            await writer.drain()

    async def _answer(self, call: str, arguments: dict[str, Any]) -> Any:
        match call:
            case "open":
                await ask_workers(self._manager, {"call": call, **arguments})
            case "pause":
                return await self.pause.begin(**arguments)
            case "load":
                await self.pause.load(**arguments)
            case "resume":
                await self.pause.end()
            case "check_adapter":
                self._adapters.check(**arguments)
            case "stage_adapter":
                await self._adapters.stage(**arguments)
            case "commit_adapter":
                await self._adapters.commit(**arguments)
            case "withdraw_adapter":
                await self._adapters.withdraw(**arguments)
        return None
