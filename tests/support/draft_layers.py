"""A folder with a draft (MTP) layer, under the names that DeepSeek-V3's own folder has."""

import json

import safetensors.torch
import torch

from architectures import build

DRAFT_LAYER = "model.layers.2."


def save_with_draft_layer(folder):
    """Returns the draft layer's tensors."""
    build("deepseek_v3").save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config.pop("num_mtp_layers", None)
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    last = "model.layers.1."
    shapes = {name.removeprefix(last): t.shape for name, t in tensors.items() if last in name}
    shapes |= {"enorm.weight": [16], "hnorm.weight": [16], "eh_proj.weight": [16, 32]}
    shapes |= {"embed_tokens.weight": [67, 16], "shared_head.head.weight": [67, 16]}
    draft = {DRAFT_LAYER + name: torch.randn(shape) for name, shape in shapes.items()}
    safetensors.torch.save_file(tensors | draft, folder / "model.safetensors", {"format": "pt"})
    return draft
