"""Builds and runs real Megatron-Core models on a CPU, with Megatron's own PyTorch layers."""

import contextlib
import typing
import warnings
import zlib
from unittest import mock

import torch
import torch.distributed as dist

LLAMA = {
    "num_layers": 4,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-6,
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "init_method_std": 0.2,
}
EXPERTS = {
    "num_moe_experts": 8,
    "moe_ffn_hidden_size": 12,
    "moe_grouped_gemm": False,
    "moe_token_dispatcher_type": "allgather",
}
FAMILIES = {
    "llama": LLAMA,
    "qwen2": LLAMA | {"add_qkv_bias": True},
    "qwen3": LLAMA | {"qk_layernorm": True, "kv_channels": 16},
    "qwen3_moe": LLAMA | EXPERTS | {"qk_layernorm": True},
    "deepseek_v3": LLAMA
    | EXPERTS
    | {
        "multi_latent_attention": True,
        "num_query_groups": 4,
        "qk_layernorm": True,
        "q_lora_rank": 12,
        "kv_lora_rank": 8,
        "qk_head_dim": 8,
        "qk_pos_emb_head_dim": 4,
        "v_head_dim": 6,
        "mscale_all_dim": 1.0,
        "moe_layer_freq": [0, 1, 1, 1],
        "moe_shared_expert_intermediate_size": 12,
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk": 4,
        "moe_router_num_groups": 4,
        "moe_router_group_topk": 2,
        "moe_router_topk_scaling_factor": 2.5,
    },
}


class LatentCoreAttention(torch.nn.Module):
    """Megatron leaves the softmax of latent attention to Transformer Engine."""

    def __init__(self, *, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        batch_first = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        found = torch.nn.functional.scaled_dot_product_attention(
            *batch_first, is_causal=True, scale=self.scale
        )
        return found.permute(2, 0, 1, 3).flatten(2)


def _uncached_rotary_embedding(rotary, length, offset, *_):
    found = rotary.get_emb(length, offset)
    return found if isinstance(found, tuple) else (found, 1.0)


def set_up_rank():
    # These two come with Python 3.12.
    vars(typing).setdefault("override", lambda function: function)
    warn = warnings.warn
    warnings.warn = lambda *given, skip_file_prefixes=(), **options: warn(*given, **options)
    vars(torch.jit).setdefault("script", lambda function: function)
    torch._dynamo.config.disable = True
    from megatron.core.models.common.embeddings import rotary_pos_embedding as rotary
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import multi_latent_attention

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = mock.Mock
    multi_latent_attention.QuantizedTensor = mock.Mock  # it is None without Transformer Engine
    torch.Tensor.cuda = lambda tensor, *_: tensor
    rotary.RotaryEmbedding._get_cached_emb = _uncached_rotary_embedding
    zeros = torch.zeros
    torch.zeros = lambda *given, device=None, **options: zeros(
        *given, device="cpu" if device == "cuda" else device, **options
    )
    random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    return "gloo"


@contextlib.contextmanager
def chunks_of(family, tp=1, pp=1, vpp=None, ep=1, etp=None, settings=None, **options):
    """Yields this rank's model chunks, in which no two layers or experts are alike."""
    from megatron.core import parallel_state, transformer
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    sizes = {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vpp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
    }
    parallel_state.initialize_model_parallel(**sizes)
    is_latent = family == "deepseek_v3"
    config = (transformer.MLATransformerConfig if is_latent else transformer.TransformerConfig)(
        **FAMILIES[family] | sizes | (settings or {}),
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
    )
    options = {
        "vocab_size": 64,
        "position_embedding_type": "rope",
        "parallel_output": False,
    } | options
    chunks, rank = [], parallel_state.get_pipeline_model_parallel_rank()
    for index in range(vpp or 1):
        stage, virtual = index * pp + rank, {"vp_stage": index} if vpp else {}
        torch.manual_seed(stage)
        spec = get_gpt_decoder_block_spec(config, False, normalization="RMSNorm", **virtual)
        for layer in spec.layer_specs if is_latent else ():
            layer.submodules.self_attention.submodules.core_attention = LatentCoreAttention
        ends = {"pre_process": stage == 0, "post_process": stage == pp * (vpp or 1) - 1}
        chunks.append(GPTModel(config, spec, max_sequence_length=64, **ends, **virtual, **options))
    train(chunks, 0)
    yield chunks
    parallel_state.destroy_model_parallel()


@torch.no_grad()
def train(chunks, step):
    """Stands for an optimizer's step. It keeps the replicas equal."""
    groups = chunks[0].pg_collection
    for chunk in chunks:
        for name, tensor in chunk.state_dict().items():
            if torch.is_tensor(tensor) and tensor.is_floating_point():
                seed = zlib.crc32(
                    f"{name} {step} {groups.ep.rank() * ('local_experts' in name)}".encode()
                )
                generator = torch.Generator().manual_seed(seed)
                tensor.add_(torch.randn(tensor.shape, generator=generator), alpha=0.1)
    if chunks[0].share_embeddings_and_output_weights and groups.pp.size() > 1:
        owner = chunks[0] if groups.pp.rank() == 0 else chunks[-1]
        dist.broadcast(owner.shared_embedding_or_output_weight(), group=groups.pp, group_src=0)


@torch.no_grad()
def logits_of(chunks, tokens):
    """Runs Megatron's forward pass through all pipeline stages, and returns it on every rank."""
    pipeline, length, hidden = chunks[0].pg_collection.pp, tokens.shape[1], None
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    for chunk in chunks:
        for rank in range(pipeline.size()):
            box = [None]
            if rank == pipeline.rank():
                chunk.set_input_tensor(hidden)
                box = [chunk.eval()(tokens, torch.arange(length)[None], mask).numpy()]
            dist.broadcast_object_list(box, group=pipeline, group_src=rank)
            hidden = torch.from_numpy(box[0])
    return hidden
