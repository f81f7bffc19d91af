"""Builds any causal language model of transformers at a small size, from its default config."""

import contextlib

import torch
import transformers as hf

MOST_PARAMETERS = 30_000_000
TOKENS = torch.arange(5, 17)[None]

# By the names that configs have for them.
SIZES = {
    32: """hidden_size d_model n_embd embed_dim emb_dim dim word_embed_proj_dim embedding_size
        embedding_dim intermediate_size ffn_dim d_ff dff n_inner d_inner ffn_hidden_size
        encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size lru_width
        dense_intermediate_size attention_hidden_size mamba_d_ssm out_hidden_size d_embed
        moe_shared_expert_intermediate_size input_embedding_size output_embedding_size
        projection_dim block_dim block_ff_dim conv_dim mlp_intermediate_size""",
    16: """head_dim d_head d_kv kv_channels attention_head_dim v_head_dim q_lora_rank kv_lora_rank
        linear_key_head_dim linear_value_head_dim global_head_dim swa_head_dim index_head_dim
        o_lora_rank mamba_d_state state_size ssm_state_size""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank
        mamba_chunk_size chunk_size index_topk""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num""",
    2: """num_attention_heads num_key_value_heads n_head n_heads num_heads num_kv_heads
        encoder_attention_heads decoder_attention_heads attention_heads linear_num_key_heads
        linear_num_value_heads num_experts_per_tok moe_topk moe_k top_k_experts index_n_heads
        num_encoder_attention_heads num_decoder_attention_heads o_groups rescale_every""",
    1: "n_group num_group topk_group n_groups mamba_n_groups n_shared_experts",
    128: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "encoder_layers",
    "decoder_layers",
    "depth",
]
# Each is tried in turn, as what one architecture needs breaks another.
TWEAKS = [
    {},
    {"head_dim": 8},
    {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_num_heads": 4, "mamba_head_dim": 16},
    {
        "mamba_n_heads": 4,
        "mamba_d_head": 8,
        "num_heads": 4,
        "n_mamba_heads": 4,
        "mamba_headdim": 16,
    },
    {"head_dim": 128, "num_kv_shared_layers": 0},
    {"vocab_size": None, "num_kv_shared_layers": 0},
    {"num_experts_per_tok": 1, "num_experts_per_token": 1, "num_key_value_heads": 1},
    {"index_n_heads": None, "index_head_dim": None, "index_topk": None},
    {"attention_hidden_size": 64, "attention_head_dim": 32},
    {"default_language": "en_XX", "axial_pos_embds_dim": (16, 16), "layer_types": ["conv"] * 4},
]


def shrunk(config, depth, tweaks):
    """The arguments for a small config of that class."""
    known, sizes = config.to_dict(), {}
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in known.items():
        part = vars(config).get(name)
        if isinstance(part, hf.PreTrainedConfig):
            sizes[name] = type(part)(**shrunk(part, depth, tweaks))
        elif name in tweaks:
            sizes[name] = value if tweaks[name] is None else tweaks[name]
        elif name in SIZE_OF and (value is None or type(value) is int) and value != 0:
            sizes[name] = SIZE_OF[name]
        elif name.endswith(("token_id", "_index")) and type(value) is int and value >= 128:
            sizes[name] = 1 if name.startswith("pad") else 127
        elif depth and name in DEPTHS and type(value) is int:
            sizes[name] = min(value, depth)
        elif depth and isinstance(value, list) and len(value) == layers:
            sizes[name] = value[:depth]
        elif name == "is_decoder":
            sizes[name] = True
    return sizes


@torch.no_grad()
def logits_of(model):
    torch.manual_seed(0)
    return model(input_ids=TOKENS, use_cache=False).logits


def build(kind):
    """A function of the seed that builds it, or None if no size that is tried makes it run."""
    for depth in (4, None):
        for tweaks in TWEAKS:

            def built(seed, depth=depth, tweaks=tweaks):
                default = hf.AutoConfig.for_model(kind)
                config = type(default)(**shrunk(default, depth, tweaks))
                torch.manual_seed(seed)
                return hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()

            with contextlib.suppress(Exception):
                with torch.device("meta"):
                    count = sum(tensor.numel() for tensor in built(0).state_dict().values())
                if count <= MOST_PARAMETERS and logits_of(built(0)).isfinite().all():
                    return built
    return None
