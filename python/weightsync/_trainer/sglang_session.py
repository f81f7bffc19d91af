"""Sends buckets to a stock SGLang, between its calls that begin and end an update.

This is the Python side of a BucketSender in trainer_side/gathered/stock/bucket_sender.h.
"""

import concurrent.futures
import contextlib
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from weightsync._background import in_background
from weightsync._engine.pages import Unowned, memory_of, tensor_on_gpu
from weightsync._errors import EngineError, Error
from weightsync._model.tensors import DTYPES, torch_device
from weightsync._native import Deadline, TensorInfo
from weightsync._trainer.sglang_group import BroadcastGroup
from weightsync._trainer.sglang_shared_memory import SharedBucket, shares_memory

__all__ = ["Session", "Settings", "shares_memory"]

Ask = Callable[[str, str, Deadline], None]  # a route, a JSON body and a deadline


class Settings(NamedTuple):
    host: str
    port: int
    route: str
    workers: int
    is_engine_on_cpu: bool
    gpu: int  # the trainer's, or -1
    bucket_bytes: int


class Session:
    """SGLang loads one bucket while the trainer gathers the next. `_answer` is to that call."""

    def __init__(self, ask: Ask, settings: Settings, deadline: Deadline) -> None:
        self._ask_with_text, self._settings = ask, settings
        self._answer: concurrent.futures.Future[None] | None = None
        self._shared: SharedBucket | None = None
        self._group: BroadcastGroup | None = None
        if settings.route == "shm":
            # On a CPU, a worker's loader gets the shared memory itself, and may write to it.
            copies = settings.workers if settings.is_engine_on_cpu else 1
            self._shared = SharedBucket(settings.bucket_bytes, copies)
        else:
            self._group = BroadcastGroup(
                (settings.host, settings.port),
                settings.workers,
                settings.gpu if settings.route == "nccl" else -1,
                lambda path, body, by: ask(path, json.dumps(body), by),
                deadline,
            )

    def _ask(self, path: str, deadline: Deadline, **body: object) -> None:
        self._ask_with_text(path, json.dumps(body), deadline)

    def start(self, deadline: Deadline) -> None:
        try:
            self._ask("/begin_weight_update", deadline, selector="target")
        except Error as error:
            if "already open" not in str(error):
                raise
            with contextlib.suppress(Error):  # ends the update of a sender that has died
                self._ask("/end_weight_update", deadline)
            self._ask("/begin_weight_update", deadline, selector="target")

    def send(self, bucket: list[tuple[TensorInfo, int]], deadline: Deadline) -> None:
        """Each tensor is contiguous, at that address on the trainer's device."""
        # A flattened bucket has no padding, so the widest elements come first.
        bucket.sort(key=lambda each: -DTYPES[each[0].dtype].itemsize)
        manifest = [info for info, _ in bucket]
        parts = [self._bytes_at(address, info) for info, address in bucket]
        body: dict[str, Any] = {"selector": "target", "flush_cache": False}
        self._await_answer(deadline)
        if self._shared is not None:
            payloads = self._shared.fill(manifest, parts, self._settings.workers)
            body["serialized_named_tensors"] = payloads
            self._call("/update_weights_from_tensor", body, deadline)
            return
        group = self._group
        assert group is not None
        flattened = torch.cat(parts).to(torch_device(group.gpu))
        body |= {"group_name": group.name, "load_format": "flattened_bucket"}
        body["names"] = [info.name for info in manifest]
        body["shapes"] = [info.shape for info in manifest]
        body["dtypes"] = [str(DTYPES[info.dtype]).removeprefix("torch.") for info in manifest]
        answer = self._call("/update_weights_from_distributed", body, deadline)
        sending = in_background(lambda: group.broadcast(flattened, deadline))
        try:
            concurrent.futures.wait([answer, sending], return_when="FIRST_COMPLETED")
            if answer.done():
                answer.result()  # a refusal comes before the broadcast
            _await(sending, deadline)
        except Exception:
            group.abort()
            raise

    def _bytes_at(self, address: int, info: TensorInfo) -> torch.Tensor:
        size, gpu = math.prod(info.shape) * DTYPES[info.dtype].itemsize, self._settings.gpu
        memory = Unowned(address, size, gpu >= 0)
        if gpu >= 0 or not size:
            return tensor_on_gpu(memory, 0, torch.uint8, [size], torch_device(gpu))
        return torch.frombuffer(memory_of(memory), dtype=torch.uint8)

    def _call(
        self, path: str, body: dict[str, Any], deadline: Deadline
    ) -> "concurrent.futures.Future[None]":
        self._answer = in_background(lambda: self._ask(path, deadline, **body))
        return self._answer

    def _await_answer(self, deadline: Deadline) -> None:
        answer, self._answer = self._answer, None
        if answer is not None:
            _await(answer, deadline)

    def finish(self, deadline: Deadline) -> None:
        self._await_answer(deadline)
        self._ask("/end_weight_update", deadline)


def _await(work: "concurrent.futures.Future[None]", deadline: Deadline) -> None:
    while not concurrent.futures.wait([work], 0.05).done:
        if deadline.seconds_left() <= 0:
            raise EngineError("SGLang has not taken a bucket in time")
    work.result()
