"""Shared checks that a real engine is refused unless it would compute the trainer's model."""

import pytest
import safetensors.torch
import torch
import transformers

import models
import outside
import weightsync
from servers import small_llama

THETA = 50000.0
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def save_plain(versions, folder):
    torch.manual_seed(0)
    config = small_llama(versions.tokenizer, rope_theta=THETA)
    versions.save_small(folder, transformers.LlamaForCausalLM(config))


def loaded(folder, **changes):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **changes)


def assert_takes_only(versions, engine, folder, overridden, **options):
    """`overridden` holds what the engine's overrides have made of the folder's config."""
    before = engine.says()
    for model, text in (
        (loaded(folder), 'rope_type is "default" in the trainer but "yarn" in the engine'),
        (loaded(folder, **overridden, hidden_act="gelu"), 'hidden_act is "gelu" in the trainer'),
    ):
        with pytest.raises(weightsync.Mismatch, match=text):
            weightsync.Publisher(model, engines=engine.url, **options)
    tokens = [f"--token={token}" for token in options.values()]
    pushed = outside.run("push", folder, engine.url, *tokens)
    assert pushed.returncode != 0 and '"yarn" in the engine' in pushed.stderr
    assert engine.says()[0] == before[0]

    model = loaded(folder, **overridden)
    models.perturb(model)
    with weightsync.Publisher(model, engines=engine.url, **options) as publisher:
        assert "not compared" not in str(publisher.explain().engines[0].notes)
        publisher.publish(1).wait()
    versions.assert_computes(engine, model)

    models.perturb(model)
    model.save_pretrained(folder / "next")
    pushed = outside.run("push", folder / "next", engine.url, *tokens)
    assert pushed.returncode == 0, pushed.stderr
    versions.assert_computes(engine, model)


BIAS = "model.layers.0.mlp.gate.e_score_correction_bias"


def save_with_fp32_router(versions, folder):
    """In bf16, its experts' biases are all equal, and other experts are chosen."""
    torch.manual_seed(0)
    config = transformers.Glm4MoeConfig(
        vocab_size=len(versions.tokenizer),
        hidden_size=64,
        head_dim=64,
        moe_intermediate_size=64,
        n_routed_experts=4,
        num_experts_per_tok=1,
        first_k_dense_replace=0,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        initializer_range=0.2,
    )
    versions.save_small(folder, transformers.Glm4MoeForCausalLM(config).bfloat16())
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors[BIAS] = torch.tensor([1024.0, 1024.0, 1024.0, 1025.5])
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return tensors


def assert_keeps_the_router(engine, folder, tensors, **options):
    """The engine was started in bf16 from `save_with_fp32_router`."""

    def says_after(tensors):
        with weightsync.Publisher(tensors, engines=engine.url, **options) as publisher:
            publisher.publish(1).wait()
        return engine.says(prompt="Once upon a time", max_tokens=3)

    cold = engine.says(prompt="Once upon a time", max_tokens=3)
    rounded = tensors | {BIAS: tensors[BIAS].bfloat16().float()}
    assert says_after(rounded) != cold
    assert says_after({name: each.float() for name, each in tensors.items()}) == cold
    assert says_after(rounded) != cold
    pushed = outside.run("push", folder, engine.url, *(f"--token={t}" for t in options.values()))
    assert pushed.returncode == 0, pushed.stderr
    assert engine.says(prompt="Once upon a time", max_tokens=3) == cold
