"""What the shared parts of the plugin need to know from vLLM's configuration."""

from typing import Any

import torch
from vllm import envs

from weightsync._plugin.base_weights import ModelSettings
from weightsync._plugin.staging_memory import LARGEST_SHARE

_WORKING_SHARE = 0.15  # of the GPU's memory, for activations and CUDA graphs


def model_settings(config: Any) -> ModelSettings:
    model = config.model_config
    return ModelSettings(
        model=str(model.model),
        revision=model.revision,
        cache=config.load_config.download_dir,
        dtype=model.dtype,
        layers=model.get_total_num_hidden_layers(),
        ties_head=bool(getattr(model.hf_text_config, "tie_word_embeddings", False)),
        architectures=model.architectures,
        is_dummy=config.load_config.load_format == "dummy",
        can_update_draft=_can_update_draft(config),
    )


def has_draft_in_checkpoint(config: Any) -> bool:
    """Whether vLLM decodes with a draft model that is in the main checkpoint, as MTP layers are."""
    draft = getattr(config.speculative_config, "draft_model_config", None)
    if draft is None or draft is config.model_config:
        return False
    return bool(draft.model == config.model_config.model)


def _can_update_draft(config: Any) -> bool:
    """On a later pipeline stage, a draft has its own embeddings, which no slot would fill."""
    return (
        has_draft_in_checkpoint(config)
        and config.parallel_config.pipeline_parallel_size == 1
        and not getattr(config.speculative_config, "prefill_context_kv_only", False)
    )


def spare_bytes(config: Any, gpu: int) -> float:
    """Returns how much GPU memory staging may take from the KV cache.

    A vLLM that sleeps leaves the GPU to a trainer, and a KV cache of a fixed size cannot shrink.
    A vLLM that serves adapters may never get a whole version.
    """
    if (
        config.model_config.enable_sleep_mode
        or config.cache_config.kv_cache_memory_bytes
        or getattr(envs, "VLLM_ENABLE_STARTUP_PLAN", False)
        or config.lora_config is not None
    ):
        return 0
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(gpu)
    budget = total * (config.cache_config.gpu_memory_utilization or 1)
    room = min(free, budget - torch.cuda.memory_reserved(gpu))
    model, parallel = config.model_config, config.parallel_config
    heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
    # vLLM does not start unless its KV cache holds one request of the longest length.
    one_request = 2 * heads * model.get_head_size() * model.dtype.itemsize * model.max_model_len
    return float(min(room * LARGEST_SHARE, room - one_request - total * _WORKING_SHARE))
