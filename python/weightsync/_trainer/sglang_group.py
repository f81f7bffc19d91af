"""A torch process group of the trainer's rank 0 and a stock SGLang's workers."""

import contextlib
import datetime
import secrets
import socket
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from weightsync._background import in_background
from weightsync._errors import EngineError, Error
from weightsync._native import Deadline

Ask = Callable[[str, dict[str, Any], Deadline], None]

_LEAVING_SECONDS = 2


class BroadcastGroup:
    """It is built without `init_process_group`, so the trainer's own groups know nothing of it."""

    def __init__(
        self, engine: tuple[str, int], workers: int, gpu: int, ask: Ask, deadline: Deadline
    ) -> None:
        """`gpu` is the trainer's, for NCCL, or -1 for Gloo."""
        self.name, self.gpu = f"weightsync-{secrets.token_hex(16)}", gpu
        timeout = _timeout_of(deadline)
        with socket.create_connection(engine, timeout.total_seconds()) as probe:
            host, family = probe.getsockname()[0], probe.family  # the side that faces the engine
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            host, port, None, True, timeout, False, master_listen_fd=listener.detach()
        )
        body = {"master_address": host, "master_port": port, "group_name": self.name}
        body |= {"rank_offset": 1, "world_size": workers + 1}
        body["backend"] = "gloo" if gpu < 0 else "nccl"
        joining = in_background(lambda: ask("/init_weights_update_group", body, deadline))
        weakref.finalize(self, _leave, ask, self.name)
        try:
            self._group = self._join(store, host, workers + 1, timeout)
        except RuntimeError as error:
            if joining.done():
                joining.result()
            raise EngineError(
                f"SGLang's workers have not joined the trainer at {host}:{port} ({error})"
            ) from None
        joining.result()

    def _join(self, store: Any, host: str, size: int, timeout: datetime.timedelta) -> Any:
        """SGLang adds the first prefix to the store's keys, and torch the others."""
        for prefix in (self.name, f"{self.name}/", "cpu/" if self.gpu < 0 else "cuda/"):
            store = dist.PrefixStore(prefix, store)
        kind: Any = dist.ProcessGroupGloo if self.gpu < 0 else dist.ProcessGroupNCCL
        options = kind._Options() if self.gpu < 0 else kind.Options()
        options._timeout = timeout
        if self.gpu < 0:
            options._devices = [kind.create_device(host)]
        return kind(store, 0, size, options)

    def broadcast(self, tensor: torch.Tensor, deadline: Deadline) -> None:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, _timeout_of(deadline)
        self._group.broadcast([tensor], options).wait(options.timeout)

    def abort(self) -> None:
        """torch's watchdog would end the trainer over an NCCL broadcast that is never received."""
        if self.gpu >= 0:
            self._group.abort()


def _timeout_of(deadline: Deadline) -> datetime.timedelta:
    return datetime.timedelta(seconds=max(deadline.seconds_left(), 1))  # to torch, 0 means none


def _leave(ask: Ask, name: str) -> None:
    with contextlib.suppress(Error):
        ask("/destroy_weights_update_group", {"group_name": name}, Deadline.after(_LEAVING_SECONDS))
