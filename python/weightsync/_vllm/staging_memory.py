"""Reserves GPU memory for staging, before vLLM gives all that is free to its KV cache."""

import os
from typing import Any

import torch

from weightsync import _native
from weightsync._errors import Error

_LARGEST_SHARE = 1 / 3  # of the memory that the KV cache would otherwise get


def reserve(config: Any, gpu: int, sizes: list[int]) -> _native.Pages | None:
    """Returns None if versions are to be staged in host memory. `sizes` are the slots' bytes."""
    chosen = os.environ.get("WEIGHTSYNC_STAGING", "").strip()
    if chosen not in ("", "gpu", "host"):
        raise Error(f"WEIGHTSYNC_STAGING must be gpu or host, not {chosen!r}")
    if gpu < 0 or chosen == "host":
        return None
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(gpu)
    budget = total * (config.cache_config.gpu_memory_utilization or 1)
    room = min(free, budget - torch.cuda.memory_reserved(gpu))
    # A vLLM that sleeps leaves the GPU to a trainer, and a KV cache of a fixed size cannot shrink.
    is_contended = (
        config.model_config.enable_sleep_mode or config.cache_config.kv_cache_memory_bytes
    )
    if chosen == "gpu" or (not is_contended and sum(sizes) <= room * _LARGEST_SHARE):
        return _native.reserve_on_gpu(gpu, sizes)
    return None
