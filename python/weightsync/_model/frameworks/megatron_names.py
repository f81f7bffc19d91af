"""The Hugging Face names of a Megatron-Core GPTModel's tensors."""

import re
from collections.abc import Mapping

from weightsync._errors import Error

# One name, the gate and up projections, or Q, K and V. None leaves the tensor out.
Targets = str | tuple[str, ...] | None

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_MLPS = ("mlp", "mlp.shared_experts", "mlp.experts.*")
# Each linear layer may have a weight and a bias.
_LINEARS = {
    "self_attention.linear_qkv": _QKV,
    "self_attention.linear_proj": ("self_attn.o_proj",),
    "self_attention.linear_q_proj": ("self_attn.q_proj",),
    "self_attention.linear_q_down_proj": ("self_attn.q_a_proj",),
    "self_attention.linear_q_up_proj": ("self_attn.q_b_proj",),
    "self_attention.linear_kv_down_proj": ("self_attn.kv_a_proj_with_mqa",),
    "self_attention.linear_kv_up_proj": ("self_attn.kv_b_proj",),
    "mlp.router": ("mlp.gate",),
    **{f"{m}.linear_fc1": (f"{m}.gate_proj", f"{m}.up_proj") for m in _MLPS},
    **{f"{m}.linear_fc2": (f"{m}.down_proj",) for m in _MLPS},
}
# Transformer Engine fuses a norm into the linear layer after it, and Megatron's own layers do not.
_OTHERS = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "self_attention.kv_layernorm.weight": "self_attn.kv_a_layernorm.weight",
    "self_attention.linear_kv_up_proj.layer_norm_weight": "self_attn.kv_a_layernorm.weight",
    "self_attention.linear_q_up_proj.layer_norm_weight": "self_attn.q_a_layernorm.weight",
    "mlp.router.expert_bias": "mlp.gate.e_score_correction_bias",
}
_WITH_LATENT_ATTENTION = {"self_attention.q_layernorm.weight": "self_attn.q_a_layernorm.weight"}
EMBEDDINGS, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class NameMapping:
    """Maps names with the whole model's layer and expert numbers. A `*` stands for a number."""

    def __init__(self, users: Mapping[str, Targets], has_latent_attention: bool) -> None:
        in_layers: dict[str, tuple[str, ...]] = {
            f"{linear}.{leaf}": tuple(f"{each}.{leaf}" for each in targets)
            for linear, targets in _LINEARS.items()
            for leaf in ("weight", "bias")
        }
        others = _OTHERS | (_WITH_LATENT_ATTENTION if has_latent_attention else {})
        in_layers |= {name: (target,) for name, target in others.items()}
        self._rules = {
            f"decoder.layers.*.{name}": tuple(f"model.layers.*.{each}" for each in targets)
            for name, targets in in_layers.items()
        }
        self._rules |= {
            EMBEDDINGS: ("model.embed_tokens.weight",),
            "decoder.final_layernorm.weight": ("model.norm.weight",),
            HEAD: ("lm_head.weight",),
        }
        self._rules |= {name: _checked(name, targets) for name, targets in users.items()}
        self._left_out = tuple(n for n, to in users.items() if to is None and n.endswith("."))

    def targets_of(self, name: str) -> list[str]:
        pattern = _NUMBER.sub("*", name)
        if pattern.startswith(self._left_out):
            return []
        if pattern not in self._rules:
            raise Error(
                f"weightsync has no Hugging Face name for Megatron's {name}. Give it one with "
                f"weightsync.Megatron(model, config=..., mapping={{{pattern!r}: NAME}}), or map it "
                "to None to leave it out"
            )
        targets = self._rules[pattern]
        for number in _NUMBER.findall(name):
            targets = tuple(each.replace("*", number, 1) for each in targets)
        return list(targets)


def _checked(name: object, targets: object) -> tuple[str, ...]:
    listed = () if targets is None else (targets,) if isinstance(targets, str) else targets
    if isinstance(name, str) and isinstance(listed, tuple | list) and len(listed) <= 3:
        stars = name.count("*")
        if all(isinstance(each, str) and each.count("*") == stars for each in listed):
            return tuple(listed)
    raise Error(
        f"mapping must give {name!r} None or up to three names, each with as many * as it has, "
        f"not {targets!r}"
    )
