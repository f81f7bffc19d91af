"""WEIGHTSYNC_FOLLOW, with which an engine opens its receivers by itself, and follows a store."""

import asyncio
import itertools
import logging
import os
import signal
from collections.abc import Awaitable, Callable
from typing import Any

from weightsync import _native
from weightsync._remote.store import access_to_follow

_OPENING_SECONDS = 0.2
_RETRY_SECONDS = 2
_MOST_FAILURES = 15  # the server may not accept connections yet


def store_to_follow() -> str:
    return os.environ.get("WEIGHTSYNC_FOLLOW", "").strip()


def require_readable_store() -> None:
    """Keeps an engine from starting with a wrong URL or wrong credentials."""
    if store := store_to_follow():
        _native.require_readable(access_to_follow(store))


async def open_receivers(
    listen: Callable[[dict[str, Any]], Awaitable[dict[str, Any]]], log: logging.Logger
) -> None:
    """Runs in the engine's server, and asks for the port as a trainer on its host would.

    If that keeps failing, it stops the server, which would otherwise serve old weights for good.
    """
    request = {"call": "listen", "is_local": True, "publishes": True, "serve_as": "", "name": ""}
    failures = itertools.count(1)
    while True:
        try:
            answer = await listen(request)
        except Exception as error:
            answer = {"error": {"message": str(error)}}
        if "port" in answer:
            return
        cause = answer.get("error", {}).get("message")
        if cause and next(failures) == _MOST_FAILURES:
            log.error("weightsync stops the server, as it cannot follow its store: %s", cause)
            os.kill(os.getpid(), signal.SIGTERM)
            return
        await asyncio.sleep(_RETRY_SECONDS if cause else _OPENING_SECONDS)
