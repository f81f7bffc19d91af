"""Reserves GPU memory for staging, before vLLM gives all that is free to its KV cache."""

import os
from typing import Any

import torch
from vllm import envs

from weightsync import _native
from weightsync._errors import Error

_LARGEST_SHARE = 1 / 3  # of the memory that the KV cache would otherwise get
_WORKING_SHARE = 0.15  # of the GPU's memory, for activations and CUDA graphs


def reserve(config: Any, gpu: int, sizes: list[int]) -> _native.Pages | None:
    """Returns None if versions are to be staged in host memory. `sizes` are the slots' bytes."""
    chosen = os.environ.get("WEIGHTSYNC_STAGING", "").strip()
    if chosen not in ("", "gpu", "host"):
        raise Error(f"WEIGHTSYNC_STAGING must be gpu or host, not {chosen!r}")
    if gpu < 0 or chosen == "host":
        return None
    # A vLLM that sleeps leaves the GPU to a trainer, and a KV cache of a fixed size cannot shrink.
    is_contended = (
        config.model_config.enable_sleep_mode
        or config.cache_config.kv_cache_memory_bytes
        or getattr(envs, "VLLM_ENABLE_STARTUP_PLAN", False)
    )
    if chosen == "gpu" or (not is_contended and sum(sizes) <= _spare_bytes(config, gpu)):
        return _native.reserve_on_gpu(gpu, sizes)
    return None


def _spare_bytes(config: Any, gpu: int) -> float:
    """vLLM does not start unless its KV cache holds one request of the longest length."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(gpu)
    budget = total * (config.cache_config.gpu_memory_utilization or 1)
    room = min(free, budget - torch.cuda.memory_reserved(gpu))
    model, parallel = config.model_config, config.parallel_config
    heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
    one_request = 2 * heads * model.get_head_size() * model.dtype.itemsize * model.max_model_len
    return float(min(room * _LARGEST_SHARE, room - one_request - total * _WORKING_SHARE))
