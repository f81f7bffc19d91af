"""The trainer's process group, as the few collectives that the C++ core needs."""

import atexit
import datetime
import functools
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from weightsync._errors import Error

_WAIT_SECONDS = 0.2  # between checks for Ctrl-C

# The views that collectives were given, by id. Each lives until the process group drops it.
_lent_views: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


@atexit.register
def _await_lent_views() -> None:
    # Gloo's thread drops its tensors just after a collective has ended, and takes the GIL for that.
    # If the interpreter is shutting down by then, the process aborts.
    deadline = time.monotonic() + 1
    while _lent_views and time.monotonic() < deadline:
        time.sleep(0.02)


class TorchGroup:
    """Runs each collective with a timeout. python/binding/trainer_side.cc calls it by name."""

    def __init__(self, group: dist.ProcessGroup, timeout: float, option: str = "group") -> None:
        self._option = option
        self.rank = group.rank()
        self.size = group.size()
        self._group = group
        self._timeout = timeout
        backends = dist.get_backend_config(group)
        self._waits_for_gpu = "cpu" not in backends
        self._queues_on_gpu = "cuda:nccl" in backends
        self._device = torch.device("cuda" if self._waits_for_gpu else "cpu")
        self._buffer = self._gpu_buffer = torch.empty(0)

    def _scratch(self, size: int) -> torch.Tensor:
        # Collectives run on this buffer and never on the core's memory, because a collective that
        # has timed out may still write.
        if self._buffer.numel() < size:
            with torch.inference_mode(False):
                self._buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        return self._buffer[:size]

    def _run(self, collective: Callable[..., Any], *tensors: object, queues: bool = False) -> None:
        if self._device.type == "cpu":
            _lent_views.update({id(t): t for t in tensors if isinstance(t, torch.Tensor)})
        try:
            work = collective(*tensors, group=self._group, async_op=True)
            if queues:
                work.wait()  # only the CUDA stream waits, and the core enforces the deadline
            else:
                self._await(work)
        except RuntimeError as error:
            raise Error(
                f"another rank has died, or did not make this call within {self._timeout:g} s. "
                f"Every rank of the group must make it, or else pass {self._option}=. "
                f"torch says: {error}"
            ) from error

    def _await(self, work: Any) -> None:
        # Gloo's wait can be repeated after a timeout, so short waits let Ctrl-C through. A timeout
        # in NCCL's wait aborts the group, so NCCL gets a single wait.
        deadline = time.monotonic() + self._timeout
        while not self._waits_for_gpu and time.monotonic() + 2 * _WAIT_SECONDS < deadline:
            try:
                work.wait(datetime.timedelta(seconds=_WAIT_SECONDS))
                return
            except RuntimeError:
                if work.is_completed():
                    break
        work.wait(datetime.timedelta(seconds=max(deadline - time.monotonic(), _WAIT_SECONDS)))

    def all_gather(self, mine: memoryview, everyone: memoryview) -> None:
        scratch = self._scratch(len(everyone) + len(mine))
        gathered, own = scratch[: len(everyone)], scratch[len(everyone) :]
        own.copy_(torch.frombuffer(mine, dtype=torch.uint8))
        self._run(dist.all_gather, list(gathered.chunk(self.size)), own)
        torch.frombuffer(everyone, dtype=torch.uint8).copy_(gathered)

    def sum(self, memory: memoryview) -> None:
        values = torch.frombuffer(memory, dtype=torch.int64)
        total = self._scratch(len(memory)).view(torch.int64).copy_(values)
        self._run(dist.all_reduce, total)
        values.copy_(total)

    def broadcast(self, bytes_: torch.Tensor) -> None:
        """Copies rank 0's tensor to all other ranks."""
        scratch = self._scratch(len(bytes_))
        if self.rank == 0:
            scratch.copy_(bytes_)
        self._run(functools.partial(dist.broadcast, group_src=0), scratch)
        if self.rank > 0:
            bytes_.copy_(scratch)

    def release(self) -> None:
        self._buffer = self._gpu_buffer = torch.empty(0)

    def gpu_buffer(self, device: int, size: int) -> int:
        with torch.inference_mode(False):
            self._gpu_buffer = torch.empty(size, dtype=torch.uint8, device=f"cuda:{device}")
        return self._gpu_buffer.data_ptr()

    def all_gather_on_gpu(self, at: int, size: int) -> None:
        everyone = list(self._gpu_buffer[: size * self.size].chunk(self.size))
        own = self._gpu_buffer[at : at + size]
        self._run(dist.all_gather, everyone, own, queues=self._queues_on_gpu)

    def max_on_gpu(self, size: int) -> None:
        values = self._gpu_buffer[:size].view(torch.int32)
        self._run(dist.all_reduce, values, dist.ReduceOp.MAX, queues=self._queues_on_gpu)


def group_for(group: dist.ProcessGroup | None, timeout: float) -> TorchGroup | None:
    """Wraps `group`, or else the default group. Returns None for a single-process trainer."""
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if group is None:
        return None
    if not isinstance(group, dist.ProcessGroup):
        raise Error(f"group must be a process group that this rank belongs to, not {group!r}")
    return TorchGroup(group, timeout) if group.size() > 1 else None
