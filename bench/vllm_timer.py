"""An extension of vLLM's worker, which times a bare copy and reports its memory."""

import os
import time
from typing import Any

import torch


class Timer:
    def seconds_to_copy(self: Any) -> list[float]:
        """Times one copy of this worker's parameters."""
        weights = [each.data for each in self.model_runner.get_model().parameters()]
        copies = [each.clone() for each in weights]
        start = _now()
        torch._foreach_copy_(weights, copies)
        return [_now() - start]

    def memory(self: Any) -> list[int]:
        """The bytes of this worker's parameters, and those of its resident memory."""
        held = sum(each.nbytes for each in self.model_runner.get_model().parameters())
        with open("/proc/self/statm") as statm:
            return [held, int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")]


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
