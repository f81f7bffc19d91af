"""Runs in SGLang's server process, and stops generation for a swap."""

import asyncio
from typing import Any

from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput
from sglang.srt.runtime_context import get_context

from weightsync._errors import EngineError
from weightsync._sglang.workers import ask_all_stages, ask_workers

_RETRY_SECONDS = 0.05


class Pause:
    """Its methods run on the server's event loop. A swap is `begin`, `load` and `end`.

    Each request holds SGLang's update lock as a reader. Taking it as the writer therefore drains
    the requests, and holds new ones back. The schedulers are paused directly, so that the server's
    own `is_pause` is only the user's, and the server stays ready. The exception is a failed load,
    which sets `is_pause` until a load succeeds.
    """

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._pausing: asyncio.Task[None] | None = None
        self._draining: asyncio.Task[None] | None = None
        self._has_ended = asyncio.Event()
        self._holds_lock = self._has_paused_schedulers = False
        self._weights_invalid = self._owns_server_pause = False

    async def begin(self, in_flight: str, seconds: float) -> bool:
        """Returns whether generation has stopped. If not, call it again, or call `end`."""
        if self._pausing is None:
            self._has_ended.clear()
            self._pausing = asyncio.create_task(self._pause(in_flight))
        await asyncio.wait([self._pausing], timeout=seconds)
        if self._pausing.done():
            self._pausing.result()
        return self._pausing.done()

    async def _pause(self, in_flight: str) -> None:
        manager, lacks_kv_cache = self._manager, False
        if manager.is_pause or get_context().config_leaf("enable_memory_saver"):
            states = await ask_workers(manager, {"call": "state"})
            lacks_kv_cache = any(each["lacks_kv_cache"] for each in states)
            is_frozen = manager.is_pause or lacks_kv_cache
            if is_frozen and in_flight == "FINISH":
                if any(each["has_begun"] for each in states):
                    raise _cannot_finish(manager.is_pause)
                in_flight = "KEEP"  # the requests that wait have not begun
        if lacks_kv_cache:  # it runs nothing, has flushed its cache, and would defer a pause
            if in_flight == "ABORT":
                manager.abort_request(abort_all=True)
            return
        self._draining = asyncio.create_task(self._drain())  # which holds new requests back at once
        if in_flight == "FINISH":
            await self._draining
        # Even a drained scheduler may have a last batch, or a request whose client has gone.
        await self._pause_schedulers()
        if in_flight == "ABORT":
            await self._abort_until_drained(self._draining)
        await self._flush()

    async def _pause_schedulers(self) -> None:
        self._has_paused_schedulers = True
        await self._manager._async_dispatch_to_scheduler(PauseGenerationReqInput(mode="retract"))

    async def _continue_schedulers(self) -> None:
        request = ContinueGenerationReqInput(torch_empty_cache=False)
        await self._manager._async_dispatch_to_scheduler(request)

    async def _flush(self) -> None:
        """SGLang refuses while it compiles a grammar or copies KV cache, which a pause stops."""
        while True:
            try:
                return await ask_all_stages(self._manager, {"call": "flush"})
            except EngineError:
                if self._manager.is_pause:
                    raise
            await self._continue_schedulers()
            await asyncio.sleep(_RETRY_SECONDS)
            await self._pause_schedulers()

    async def _drain(self) -> None:
        lock = self._manager.model_update_lock
        try:
            await lock.acquire_writer()
        except asyncio.CancelledError:
            async with lock._cond:  # SGLang leaves the requests waiting that queued up behind us
                lock._cond.notify_all()
            raise
        self._holds_lock = True

    async def _abort_until_drained(self, draining: "asyncio.Task[None]") -> None:
        """An abort misses a request that is still being tokenized."""
        self._manager.abort_request(abort_all=True)
        while not (await asyncio.wait([draining], timeout=_RETRY_SECONDS))[0]:
            for name, state in list(self._manager.rid_to_state.items()):
                if state.dispatched:
                    self._manager.abort_request(name)

    async def load(self, label: str) -> None:
        manager, self._weights_invalid = self._manager, True
        await ask_all_stages(manager, {"call": "load", "label": label})
        self._weights_invalid = False
        manager._update_weight_version_if_provided(label)

    async def end(self) -> None:
        manager = self._manager
        for task in filter(None, (self._pausing, self._draining)):
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        self._pausing = self._draining = None
        must_continue = self._has_paused_schedulers
        if self._weights_invalid:
            self._owns_server_pause |= not manager.is_pause
            manager.is_pause = True
        elif self._owns_server_pause:
            manager.is_pause, self._owns_server_pause, must_continue = False, False, True
        if must_continue and not manager.is_pause:
            await self._continue_schedulers()
        self._has_paused_schedulers = False
        self._has_ended.set()
        if self._holds_lock:
            self._holds_lock = False
            await manager.model_update_lock.release_writer()
        async with manager.is_pause_cond:  # a user's abort holds this until the lock is free
            manager.is_pause_cond.notify_all()

    async def before_user_continues(self) -> None:
        """Waits for a swap that has stopped the schedulers. Raises if it has left a mixture."""
        if self._has_paused_schedulers:
            await self._has_ended.wait()
        if self._weights_invalid:
            raise ValueError(
                "weightsync's last version has failed to load, so the weights may be a mixture. "
                "Publish or push a version, which also continues generation"
            )


def _cannot_finish(is_paused: bool) -> EngineError:
    state, remedy = "has released its KV cache", "Resume its memory"
    if is_paused:
        state, remedy = "is paused", "Continue it"
    return EngineError(
        f"SGLang {state} with requests in flight, which cannot finish on the old version. "
        f"{remedy} or abort them first, or give in_flight='keep' or 'abort'"
    )
