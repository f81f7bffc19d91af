"""Tiny real transformers architectures. Most matrices are square, which hides a wrong transpose."""

import tempfile
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch
import torch.distributed as dist
import transformers as hf

TEXT = {"vocab_size": 67, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
TEXT |= {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
EXPERTS = {"num_experts_per_tok": 2}
IMAGE, START = 66, 65
TOKENS = torch.arange(2, 12)[None]


def _qwen2_5_vl():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 16, "patch_size": 2, "fullatt_block_indexes": [0]}
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    is_old = hf.__version__.startswith("4.")
    return hf.Qwen2_5_VLForConditionalGeneration(
        hf.Qwen2_5_VLConfig(
            text_config=TEXT | {"rope_scaling" if is_old else "rope_parameters": rope},
            vision_config=vision,
            image_token_id=IMAGE,
            vision_start_token_id=START,
        )
    )


def _llava():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 4, "patch_size": 2}
    return hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(
            vision_config=hf.CLIPVisionConfig(**vision),
            text_config=hf.LlamaConfig(**TEXT),
            image_token_id=IMAGE,
        )
    )


def _deepseek_v3():
    sizes = {"moe_intermediate_size": 16, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
    sizes |= {"q_lora_rank": 16, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    return hf.DeepseekV3ForCausalLM(
        hf.DeepseekV3Config(**TEXT, **EXPERTS, **sizes, v_head_dim=8, first_k_dense_replace=1)
    )


_BUILDERS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, attention_bias=True)),
    "deep_and_tied": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(**TEXT | {"num_hidden_layers": 4, "tie_word_embeddings": True})
    ),
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**TEXT, head_dim=8)),
    "gemma3": lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**TEXT, head_dim=8)),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=67, n_embd=16, n_layer=2, n_head=2, initializer_range=0.2)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=67, d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2)
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**TEXT, **EXPERTS, num_local_experts=4)
    ),
    "qwen3_moe": lambda: hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(**TEXT, **EXPERTS, num_experts=4, moe_intermediate_size=16)
    ),
    "deepseek_v3": _deepseek_v3,
    "gpt_oss": lambda: hf.GptOssForCausalLM(
        hf.GptOssConfig(**TEXT, **EXPERTS, num_local_experts=4, head_dim=8)
    ),
    "qwen2_5_vl": _qwen2_5_vl,
    "llava": _llava,
}


def build(name, seed=0):
    torch.manual_seed(seed)
    return _BUILDERS[name]().eval()


def as_saved(model, ties=()):
    """What save_pretrained writes, and of `ties` those that it leaves out as tied."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(dist, "is_initialized", bool):
        model.save_pretrained(folder)  # as in a process of its own
        saved = safetensors.torch.load(Path(folder, "model.safetensors").read_bytes())
    tied = {name: tensor for name, tensor in model.state_dict().items() if name in ties}
    return {name: tied[name] for name in tied.keys() - saved.keys()} | saved


def inputs_for(name):
    pixels = torch.randn(96, generator=torch.Generator().manual_seed(0))
    if name == "t5":
        return {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    if name == "llava":
        tokens = torch.cat([torch.full((1, 4), IMAGE), TOKENS], 1)
        return {"input_ids": tokens, "pixel_values": pixels[:48].view(1, 3, 4, 4)}
    if name == "qwen2_5_vl":
        tokens = torch.cat([torch.tensor([[START, IMAGE]]), TOKENS], 1)
        image = {"pixel_values": pixels.view(4, 24), "image_grid_thw": torch.tensor([[1, 2, 2]])}
        return {"input_ids": tokens, **image}
    return {"input_ids": TOKENS}


@torch.no_grad()
def logits_of(model, architecture):
    return model(**inputs_for(architecture)).logits


def assert_computes(model, architecture, expected):
    torch.testing.assert_close(logits_of(model, architecture), expected, rtol=1e-3, atol=2e-4)
