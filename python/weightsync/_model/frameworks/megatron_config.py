"""What a Megatron-Core GPTModel computes, as the settings of a transformers config."""

import math
from typing import Any

import torch

from weightsync._errors import Error, Mismatch

# The model types that megatron_names.py covers. The last two are built like Llama.
FAMILIES = ("llama", "qwen3", "qwen3_moe", "deepseek_v3", "qwen2", "mistral")
# Settings that no tensor's name or shape shows, with the only value that those models have.
_FIXED = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "softmax_type": "vanilla",
} | dict.fromkeys(
    (
        *("layernorm_zero_centered_gamma", "apply_residual_connection_post_layernorm"),
        *("rotary_interleaved", "no_rope_freq", "qk_l2_norm", "attn_logit_softcapping"),
        *("softmax_scale", "use_mup", "moe_apply_probs_on_input", "glu_linear_offset"),
        *("activation_func_clamp_value", "activation_func_tanh_clamp_scale"),
    )
)
_OTHER_LAYOUTS = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")


def family_of(config: Any) -> str:
    if config.multi_latent_attention:
        return "deepseek_v3"
    if config.num_moe_experts:
        return "qwen3_moe"
    if config.qk_layernorm:
        return "qwen3"
    return "qwen2" if config.add_qkv_bias and not config.add_bias_linear else "llama"


def config_for(model: Any) -> Any:
    """Returns the transformers config of a model that the user has given no config for."""
    import transformers

    family = family_of(model.config)
    settings = _settings_of(model, family) | _sizes_of(model, family)
    return transformers.CONFIG_MAPPING[family](**settings)


def require_same(model: Any, config: Any, has_mapping: bool) -> None:
    """Refuses a config under which an engine would compute something else than the model."""
    for name in _OTHER_LAYOUTS:
        _require(model.config, name, None, "a Hugging Face model")
    if config.model_type not in FAMILIES:
        if has_mapping:
            return
        raise Error(
            f"weightsync has no mapping from Megatron to {config.model_type}. Pass mapping=. It "
            f"has one for {', '.join(FAMILIES)}"
        )
    for name, value in _settings_of(model, config.model_type).items():
        given: Any = getattr(config, name, None)
        pairs = {name: (value, given)}
        if isinstance(value, dict):
            pairs = {
                key: (each, given.get(key, _ROPE_DEFAULTS.get(key))) for key, each in value.items()
            }
        for key, (ours, theirs) in pairs.items():
            if ours != theirs:
                raise Mismatch(f"{key} is {ours!r} in Megatron's model, and {theirs!r} in config=")


_ROPE_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 0}


def _require(owner: Any, name: str, wanted: object, family: str) -> None:
    found = getattr(owner, name, wanted)
    if (found or None) != wanted:
        raise Mismatch(
            f"Megatron's {name} is {getattr(found, '__name__', found)!r}, which {family} has no "
            "setting for"
        )


def _settings_of(model: Any, family: str) -> dict[str, Any]:
    """Returns the settings that the tensors' shapes do not show."""
    config, shown = model.config, f"transformers' {family}"
    for name, value in _FIXED.items():
        _require(config, name, value, shown)
    _require(model, "rotary_percent", 1, shown)
    settings = {
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_attention_heads,
        "rms_norm_eps": config.layernorm_epsilon,
        "hidden_act": "silu",
        "tie_word_embeddings": model.share_embeddings_and_output_weights,
        "rope_parameters": _rope_of(model, shown),
    }
    if family == "mistral":
        settings["sliding_window"] = config.window_size and config.window_size[0] + 1
    else:
        _require(config, "window_size", None, shown)
    if family == "qwen3_moe":
        _require(config, "moe_router_score_function", "softmax", shown)
        for name in ("moe_router_group_topk", "moe_router_topk_scaling_factor"):
            _require(config, name, None, shown)
        settings["num_experts_per_tok"] = config.moe_router_topk
        settings["norm_topk_prob"] = not config.moe_router_pre_softmax
    if family == "deepseek_v3":
        settings |= {"rope_interleave": True, "qk_nope_head_dim": config.qk_head_dim}
        if config.num_moe_experts:
            settings |= _deepseek_routing_of(config, shown)
    return settings


def _deepseek_routing_of(config: Any, shown: str) -> dict[str, Any]:
    _require(config, "moe_router_score_function", "sigmoid", shown)
    groups = config.moe_router_group_topk
    if (
        groups and groups != config.moe_router_num_groups
    ):  # transformers ranks groups by two experts
        _require(config, "moe_router_topk", 2 * groups, shown)
    return {
        "num_experts_per_tok": config.moe_router_topk,
        "norm_topk_prob": config.moe_router_topk > 1,
        "routed_scaling_factor": float(config.moe_router_topk_scaling_factor or 1),
        "n_group": config.moe_router_num_groups if groups else 1,
        "topk_group": groups or 1,
    }


def _rope_of(model: Any, shown: str) -> dict[str, Any]:
    config, is_latent = model.config, model.config.multi_latent_attention
    plain = {"rope_type": "default", "rope_theta": float(model.rotary_base)}
    if (config.rope_type if is_latent else model.position_embedding_type) == "yarn":
        prefix = "" if is_latent else "yarn_"
        names = ("original_max_position_embeddings", *_ROPE_DEFAULTS)
        factor = float(getattr(config, f"{prefix}rotary_scaling_factor"))
        yarn = {name: getattr(config, prefix + name) for name in names} | {"factor": factor}
        return plain | yarn | {"rope_type": "yarn"} if factor != 1 else plain
    if is_latent:
        return plain
    _require(model, "position_embedding_type", "rope", shown)
    rotary = model.rotary_pos_emb
    if model.rotary_scaling:
        _require(rotary, "seq_len_interpolation_factor", None, shown)
        # Megatron keeps the factor only within the frequencies. The other values are its constants.
        count = len(rotary.inv_freq)
        lowest = math.pow(model.rotary_base, -(count - 1) / count)
        # A frequency is divided by the factor, except for a share that grows with the frequency.
        share = min(max((8192 * lowest / math.tau - 1) / 3, 0), 1)
        scaled = rotary.inv_freq[-1].item() / lowest - share
        return plain | {
            "rope_type": "llama3",
            "factor": round((1 - share) / scaled, 3) if share < 1 else 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    factor = rotary.seq_len_interpolation_factor
    return plain | {"rope_type": "linear", "factor": float(factor)} if factor else plain


def _sizes_of(model: Any, family: str) -> dict[str, Any]:
    config = model.config
    sizes = {
        # Megatron-Bridge's configs have the vocabulary's size without its padding.
        "vocab_size": getattr(config, "vocab_size", None) or model.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.ffn_hidden_size,
        "max_position_embeddings": model.max_sequence_length,
        "num_key_value_heads": config.num_query_groups,
        "attention_bias": config.add_bias_linear,
    }
    pattern = config.moe_layer_freq
    is_dense = [
        not config.num_moe_experts or (i % pattern if isinstance(pattern, int) else not pattern[i])
        for i in range(config.num_layers)
    ]
    if family == "llama":
        sizes["mlp_bias"] = config.add_bias_linear
    if config.num_moe_experts:
        sizes["moe_intermediate_size"] = config.moe_ffn_hidden_size
    if family == "qwen3_moe":
        sizes["num_experts"] = config.num_moe_experts
        sizes["mlp_only_layers"] = [layer for layer, dense in enumerate(is_dense) if dense]
    if family != "deepseek_v3":
        return sizes | {"head_dim": config.kv_channels}
    if config.num_moe_experts:
        shared = config.moe_shared_expert_intermediate_size or 0
        sizes["n_routed_experts"] = config.num_moe_experts
        sizes["n_shared_experts"] = shared // config.moe_ffn_hidden_size
    return sizes | {
        "num_key_value_heads": config.num_attention_heads,
        "first_k_dense_replace": sum(map(bool, is_dense)),
        "q_lora_rank": config.q_lora_rank,
        "kv_lora_rank": config.kv_lora_rank,
        "qk_rope_head_dim": config.qk_pos_emb_head_dim,
        "v_head_dim": config.v_head_dim,
    }
