"""Llama 3 8B's shape, with random weights. The vocabulary shrinks with the number of layers."""

from typing import Any

import torch
import transformers


def llama(tiny: bool, layers: int, dtype: torch.dtype) -> Any:
    scale = 16 if tiny else 1
    config = transformers.LlamaConfig(
        vocab_size=128256 * layers // 32 // scale,
        hidden_size=4096 // scale,
        intermediate_size=14336 // scale,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def checksums(model: torch.nn.Module) -> list[int]:
    """Returns a checksum of each tensor's bf16 bits, computed without weightsync."""
    parts = (p.detach().flatten().split(1 << 26) for p in model.parameters())
    return [sum(int(part.bfloat16().view(torch.int32).sum()) for part in each) for each in parts]
