"""Collectives for the Python side of a save or a resume. An error on one rank is raised on all."""

import json
from collections.abc import Callable
from typing import Any

import torch

from weightsync import _errors
from weightsync._group import TorchGroup

_BUCKET = 16 << 20


class Ranks:
    def __init__(self, group: TorchGroup | None) -> None:
        self._group = group
        self.rank = group.rank if group else 0
        self.size = group.size if group else 1

    def run_on_all(self, step: Callable[[], Any]) -> list[Any]:
        """Runs `step` on every rank, and returns all results, which must be JSON values.

        If any rank fails, all ranks raise the error of the lowest rank that failed.
        """
        cause = None
        try:
            answer = json.dumps([None, step()])
        except Exception as error:
            cause, kind, text = error, type(error).__name__, str(error)
            if not isinstance(error, _errors.Error):
                kind, text = "CheckpointError", f"{kind}: {text}"
            answer = json.dumps([kind, f"on rank {self.rank}: {text}" if self.rank else text])
        answers = [json.loads(each) for each in self._gather(answer.encode())]
        for kind, text in answers:
            if kind is not None:
                raise getattr(_errors, kind, _errors.Error)(text) from cause
        return [result for _, result in answers]

    def run_on_rank_zero(self, step: Callable[[], Any]) -> Any:
        """Runs `step` on rank 0 only, and returns its result, a JSON value, on every rank."""
        text = bytearray()

        def answer() -> int:
            text.extend(json.dumps(step()).encode() if self.rank == 0 else b"")
            return len(text)

        size = self.run_on_all(answer)[0]
        text = text.ljust(size)
        self.broadcast_from_rank_zero(torch.frombuffer(text, dtype=torch.uint8))
        return json.loads(text)

    def broadcast_from_rank_zero(self, tensor: torch.Tensor) -> None:
        """Broadcasts a contiguous CPU tensor from rank 0."""
        if self._group is not None:
            for part in tensor.reshape(-1).view(torch.uint8).split(_BUCKET):
                self._group.broadcast(part)

    def _gather(self, mine: bytes) -> list[bytes]:
        if self._group is None:
            return [mine]
        sizes = memoryview(bytearray(8 * self.size))
        self._group.all_gather(memoryview(bytearray(len(mine).to_bytes(8, "little"))), sizes)
        longest = max(sizes.cast("q"))
        everyone = bytearray(longest * self.size)
        self._group.all_gather(memoryview(bytearray(mine.ljust(longest))), memoryview(everyone))
        return [bytes(everyone[at : at + longest]) for at in range(0, len(everyone), longest)]
