"""What TRL's trainers need to run on a CPU, beyond vLLM's operators."""

import importlib
import itertools
import os
import types

import torch


def use_plain_tree_attention():
    """Takes the place of the FlashAttention kernel that TRL downloads."""
    from trl.trainer import async_grpo_trainer

    def varlen(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
        found = []
        chains = (itertools.pairwise(each.tolist()) for each in (cu_seqlens_q, cu_seqlens_k))
        for (first, end), keys in zip(*chains, strict=True):
            parts = query[first:end], key[slice(*keys)], value[slice(*keys)]
            mask = torch.ones(end - first, len(parts[1]), dtype=torch.bool)
            mask = mask.tril(len(parts[1]) - (end - first))
            found.append(
                torch.nn.functional.scaled_dot_product_attention(
                    *(each.transpose(0, 1) for each in parts),
                    mask,
                    scale=softmax_scale,
                    enable_gqa=True,
                ).transpose(0, 1)
            )
        return torch.cat(found)

    async_grpo_trainer.get_peak_flops_per_device = lambda *_: None
    async_grpo_trainer._flash_attn = lambda *_: types.SimpleNamespace(flash_attn_varlen_func=varlen)


def arguments_for(sharding):
    """Accelerate shards only on GPUs by itself. Returns the training arguments for the sharding."""
    from accelerate import state
    from accelerate.utils import DistributedType

    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda *given, device_ids=None, **more: barrier(*given, **more)
    state.PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
    torch.distributed.init_process_group("gloo")
    if sharding == "zero3":
        os.environ["DS_ACCELERATOR"] = "cpu"
        importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
        config = {
            "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
        }
        return {"deepspeed": config | {"train_micro_batch_size_per_gpu": "auto"}}
    start = state.AcceleratorState.__init__

    def with_fsdp(self, *given, fsdp_plugin=None, **more):
        start(self, *given, fsdp_plugin=fsdp_plugin, **more)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    state.AcceleratorState.__init__ = with_fsdp
    return {"fsdp": True, "fsdp_config": {"version": 2}}
