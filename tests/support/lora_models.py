"""Real architectures with trained PEFT adapters of every kind."""

import warnings

import peft
import torch

import architectures

ALL = {"target_modules": "all-linear"}
DORA = ALL | {"use_dora": True}
ATTENTION = {"target_modules": ["q_proj", "o_proj"]}
EXPERTS = ATTENTION | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PATTERNS = {"use_rslora": True, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {"up_proj": 1}}
TIED = {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}

# The architecture, and the adapters that are active together.
TRAINERS = {
    "patterns": ("qwen3", ALL | PATTERNS),
    "dora": ("llama", DORA),
    "dora_on_conv1d": ("gpt2", DORA),
    "dora_on_embeddings": ("llama", DORA | {"target_modules": ["embed_tokens", "lm_head"]}),
    "dora_on_conv2d": ("llava", DORA | {"target_modules": ["patch_embedding", "q_proj"]}),
    "conv3d": ("qwen2_5_vl", {"target_modules": ["patch_embed.proj", "qkv", "o_proj"]}),
    "encoder_decoder": ("t5", DORA),
    "lora_bias": ("llama", ATTENTION | {"lora_bias": True}),
    "trained_biases": ("llama", ALL | {"bias": "all"}),
    "pissa": ("llama", ALL | {"init_lora_weights": "pissa"}),
    "tokens": ("llama", ATTENTION | {"trainable_token_indices": [40, 3, 4, 66]}),
    "tied_tokens": ("gemma3", ATTENTION | {"trainable_token_indices": [9, 2]}),
    "tied_embeddings": ("gemma3", TIED),
    "several": ("llama", ALL, ATTENTION | {"r": 2, "lora_bias": True}),
    "several_with_dora": ("llama", DORA, ATTENTION, DORA | {"r": 2}),
    "vision_and_text": ("qwen2_5_vl", ALL),
    **{name: (name, EXPERTS) for name in ("mixtral", "qwen3_moe", "gpt_oss")},
    "deepseek_v3": ("deepseek_v3", EXPERTS | {"target_modules": ["kv_b_proj", "o_proj"]}),
}


def trained(architecture, *settings):
    model = architectures.build(architecture)
    configs = [peft.LoraConfig(**{"r": 3, "lora_alpha": 7} | each) for each in settings]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(model, configs[0], "0")
        for index, config in enumerate(configs[1:], 1):
            model.add_adapter(str(index), config)
    model.base_model.set_adapter(list(model.peft_config))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1 * parameter.requires_grad)
    return model.eval()
