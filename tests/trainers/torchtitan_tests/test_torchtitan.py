"""Real torchtitan models. The expected values come from its forward pass, and from its adapters."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import models
import ranks
import weightsync
from reference import assert_same

CASES = {}
case = ranks.adding_to(CASES)
TOKENS = torch.randint(2048, (12,), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 2048, "hidden_size": 256, "num_attention_heads": 16, "num_hidden_layers": 2}
QWEN = SIZES | {"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1e6}
LLAMA_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
CONFIGS = {
    "llama": transformers.LlamaConfig(
        **SIZES,
        intermediate_size=768,
        rms_norm_eps=1e-5,
        rope_parameters=LLAMA_ROPE,
        max_position_embeddings=131072,
    ),
    "qwen3": transformers.Qwen3Config(**QWEN, intermediate_size=3072, tie_word_embeddings=True),
    "qwen3_moe": transformers.Qwen3MoeConfig(
        **QWEN, moe_intermediate_size=768, num_experts=64, norm_topk_prob=True
    ),
}


def attention(query, key, value, *, scale=None, **_):
    """Takes the place of torchtitan's attention kernels, which need a GPU."""
    heads_first = (each.transpose(0, 1) for each in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(
        *heads_first, is_causal=True, scale=scale, enable_gqa=True
    ).transpose(0, 1)


def build(family, seed=0):
    from torchtitan.config import ParallelismConfig
    from torchtitan.models import llama3, qwen3
    from torchtitan.models.llama3.state_dict_adapter import Llama3StateDictAdapter
    from torchtitan.models.qwen3.state_dict_adapter import Qwen3StateDictAdapter

    package, adapter = (
        (llama3, Llama3StateDictAdapter) if family == "llama" else (qwen3, Qwen3StateDictAdapter)
    )
    flavor = "debugmodel_moe" if family == "qwen3_moe" else "debugmodel"
    config = package.build_model_config(flavor, parallelism=ParallelismConfig(), seq_len=64)
    del config.layers[2:]
    torch.manual_seed(seed)
    model = config.build()
    with torch.no_grad():
        model.init_states()
    models.perturb(model)
    for layer in model.layers.values():
        layer.attention.inner_attention.forward = attention
    return model, adapter(config, None)


def shard(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*model.layers.values(), model):
        fully_shard(unit, mesh=mesh)


def load(folder):
    loaded, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "latest", output_loading_info=True
    )
    assert not any(notes.values())
    return loaded


@case(("llama",), ("qwen3",))
def an_export_and_an_engine_compute_what_torchtitan_does(family, folder):
    (model, adapter), served = (
        build(family),
        transformers.AutoModelForCausalLM.from_config(CONFIGS[family]),
    )
    with torch.no_grad():
        expected = model(TOKENS, torch.arange(len(TOKENS)))
    shard(model)
    titan = weightsync.TorchTitan([model], adapter, config=CONFIGS[family])
    with (
        ranks.engine_on_rank_0(served) as url,
        weightsync.Publisher(titan, engines=[url], checkpoints=folder) as publisher,
    ):
        publisher.publish(1, save=True).wait()
    for each in (served, load(folder)) if dist.get_rank() == 0 else ():
        with torch.no_grad():
            torch.testing.assert_close(each(TOKENS[None]).logits[0], expected, rtol=1e-3, atol=1e-3)


@case()
def sharded_experts_are_stored_as_the_adapter_stores_them(folder):
    model, adapter = build("qwen3_moe")
    expected = adapter.to_hf({name: each.clone() for name, each in model.state_dict().items()})
    shard(model)
    titan = weightsync.TorchTitan(model, adapter, config=CONFIGS["qwen3_moe"])
    assert_same(dict(weightsync.full_tensors(titan)), expected)


@case()
def pipeline_stages_are_saved_and_resumed(folder):
    (model, adapter), (fresh, _) = build("llama"), build("llama", seed=1)
    expected = adapter.to_hf(model.state_dict())
    CONFIGS["llama"].save_pretrained(assets := folder / f"assets-{dist.get_rank()}")
    adapter.hf_assets_path = str(assets)
    for each in (model, fresh):
        del each.layers[str(1 - dist.get_rank())]
        for name in ("tok_embeddings",) if dist.get_rank() else ("norm", "lm_head"):
            setattr(each, name, None)
    with weightsync.Publisher(
        weightsync.TorchTitan(model, adapter), checkpoints=folder / "ckpt"
    ) as publisher:
        publisher.save(3, state={})
    assert_same(load(folder / "ckpt"), expected)
    assert weightsync.resume(folder / "ckpt", weightsync.TorchTitan(fresh, adapter)) == 3
    assert_same(fresh, model)


@case()
def a_parameter_that_the_adapter_leaves_out_is_refused(folder):
    model, adapter = build("llama")
    with pytest.raises(weightsync.Mismatch, match=r"makes .*gate_proj.weight \[768, 256\]"):
        config = transformers.LlamaConfig(**SIZES, intermediate_size=700)
        weightsync.full_tensors(weightsync.TorchTitan(model, adapter, config=config))
    model.layers["0"].attention.wo.lora_a = torch.nn.Linear(256, 4, bias=False)
    with pytest.raises(weightsync.Error, match=r"leaves out the parameter .*wo\.lora_a\.weight"):
        weightsync.full_tensors(weightsync.TorchTitan(model, adapter, config=CONFIGS["llama"]))


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(name):
    ranks.assert_passes(__name__, 2, name)
