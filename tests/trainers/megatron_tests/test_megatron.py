"""Real Megatron-Core models. The expected logits are those of Megatron's own forward pass."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers

import ranks
import weightsync
from counted_walks import counted_walks
from megatron_on_cpu import chunks_of, logits_of, set_up_rank, train
from reference import assert_same

__all__ = ["set_up_rank"]
CASES = {}
case = ranks.adding_to(CASES)
TOKENS = torch.randint(61, (1, 24), generator=torch.Generator().manual_seed(0))
TIED = {"share_embeddings_and_output_weights": True}
LAYOUTS = {
    "whole": {},
    "tp": {"tp": 2},
    "tp_tied_scaled": {"tp": 2, "rope_scaling": True, "rotary_base": 500000, **TIED},
    "tp_one_query_group": {"tp": 2, "settings": {"num_query_groups": 1}},
    "pp_tied": {"pp": 2, **TIED},
    "vpp": {"pp": 2, "vpp": 2},
    "ep": {"ep": 2},
    "tp_ep": {"tp": 2, "ep": 2, "etp": 1},
    "4:tp_vpp": {"tp": 2, "pp": 2, "vpp": 2},
    "4:pp_ep": {"pp": 2, "ep": 2},
    "4:etp_ep": {"tp": 2, "ep": 2, "etp": 2},
}
LLAMA = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def exported(model, folder, **options):
    with weightsync.Publisher(model, checkpoints=folder, **options) as publisher:
        saved = publisher.save(0).wait().checkpoint
    loaded, notes = transformers.AutoModelForCausalLM.from_pretrained(
        ranks.from_rank_0(saved), output_loading_info=True
    )
    assert not any(notes.values())
    return loaded


def assert_computes(model, expected):
    with torch.no_grad():
        found = model(TOKENS).logits
    torch.testing.assert_close(found, expected[..., : found.shape[-1]], rtol=1e-4, atol=1e-4)


def copies_of(chunks):
    return {
        f"{i}.{n}": p.clone() for i, each in enumerate(chunks) for n, p in each.named_parameters()
    }


@case(
    *(("llama", each) for each in ("whole", "tp_tied_scaled", "tp_one_query_group", "vpp")),
    ("qwen2", "tp"),
    *(("qwen3", each) for each in ("tp", "pp_tied", "4:tp_vpp")),
    *(("qwen3_moe", each) for each in ("tp", "ep", "tp_ep", "4:etp_ep")),
    *(("deepseek_v3", each) for each in ("tp", "ep", "vpp", "4:pp_ep")),
)
def an_export_and_an_engine_compute_what_megatron_does(family, layout, folder):
    if layout.startswith("4:") != (dist.get_world_size() == 4):
        return
    with chunks_of(family, **LAYOUTS[layout]) as chunks:
        served = exported(chunks, folder)
        assert served.config.model_type == family
        assert_computes(served, logits_of(chunks, TOKENS))
        with (
            ranks.engine_on_rank_0(served) as url,
            weightsync.Publisher(chunks, engines=[url]) as publisher,
            counted_walks() as walks,
        ):
            train(chunks, 1)
            before = copies_of(chunks)
            publisher.publish(1).wait()
        assert all(each is served for each in walks)
        assert_same(copies_of(chunks), before)
        expected = logits_of(chunks, TOKENS)
        if dist.get_rank() == 0:
            assert_computes(served, expected)


@case((64,), (256,))
def a_config_drops_the_padding_of_the_vocabulary(padded, folder):
    from megatron.core.transformer.module import Float16Module

    transformers.LlamaConfig(**LLAMA).save_pretrained(config := folder / f"{dist.get_rank()}")
    with chunks_of("llama", tp=2, vocab_size=padded) as chunks:
        loaded = exported(weightsync.Megatron(chunks[0], config=config), folder / "ckpt")
        assert loaded.lm_head.weight.shape == (61, 32)
        assert_computes(loaded, logits_of(chunks, TOKENS))
        half = copy.copy(chunks[0].config)
        half.bf16 = True
        wrapped = weightsync.Megatron(Float16Module(half, chunks[0]), config=loaded.config)
        assert_same(dict(weightsync.full_tensors(wrapped)), loaded.bfloat16())


@case()
def a_tensor_with_no_mapping_is_refused_until_it_has_one(folder):
    with chunks_of("llama", tp=2) as (model,):
        expected = logits_of([model], TOKENS)
        for layer in model.decoder.layers:
            layer.mlp.fused = layer.mlp._modules.pop("linear_fc1")
        model.value_head = torch.nn.Linear(32, 1)
        with pytest.raises(weightsync.Error, match=r"no Hugging Face name.*layers\.\*\.mlp\.fused"):
            exported(model, folder)
        names = tuple(f"model.layers.*.mlp.{each}_proj.weight" for each in ("gate", "up"))
        mapping = {"decoder.layers.*.mlp.fused.weight": None, "value_head.": None}
        with pytest.raises(weightsync.CheckpointError, match=r"no rank holds .*gate_proj"):
            exported(weightsync.Megatron(model, mapping=mapping), folder)
        mapping["decoder.layers.*.mlp.fused.weight"] = names
        assert_computes(exported(weightsync.Megatron(model, mapping=mapping), folder), expected)


@case()
def transformer_engines_names_give_the_same_model(folder):
    """A stand-in for Transformer Engine, which needs a GPU: the tensors are moved to its names."""
    with chunks_of("qwen3_moe", ep=2) as (model,):
        expected = logits_of([model], TOKENS)
        for layer in model.decoder.layers:
            norm = layer._modules.pop("input_layernorm")
            layer.self_attention.linear_qkv.layer_norm_weight = norm.weight
            experts = layer.mlp.experts._modules.pop("local_experts")
            for name in ("linear_fc1", "linear_fc2"):
                weights = {f"weight{i}": getattr(e, name).weight for i, e in enumerate(experts)}
                layer.mlp.experts.add_module(name, torch.nn.ParameterDict(weights))
        assert_computes(exported(model, folder), expected)


@case()
def what_an_engine_would_compute_differently_is_refused(folder):
    for settings, text in [
        ({"activation_func": torch.nn.functional.gelu}, "activation_func is 'gelu'"),
        ({"rotary_interleaved": True}, "rotary_interleaved is True"),
    ]:
        with (
            chunks_of("llama", settings=settings) as chunks,
            pytest.raises(weightsync.Mismatch, match=text),
        ):
            exported(chunks, folder)
    with chunks_of("llama", tp=2) as chunks:
        for changes, text in [
            ({"rope_theta": 5.0}, r"rope_theta is 10000.0 in Megatron's model, and 5.0"),
            ({"intermediate_size": 50}, r"linear_fc1.weight is \[48, 32\] on each of 2"),
            ({"vocab_size": 65}, r"is \[64, 32\], where the config gives \[65, 32\]"),
        ]:
            with pytest.raises(weightsync.Mismatch, match=text):
                config = transformers.LlamaConfig(**LLAMA | changes)
                exported(weightsync.Megatron(chunks, config=config), folder)
        with pytest.raises(weightsync.Error, match="no mapping from Megatron to gpt2"):
            weightsync.Megatron(chunks, config=transformers.GPT2Config(n_layer=1))


@case()
def shards_are_never_saved_as_a_whole_model(folder):
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    with chunks_of("llama", tp=2) as (model,):
        with pytest.raises(weightsync.Error, match="has shards on ranks outside the group"):
            exported(model, folder / str(dist.get_rank()), group=alone)
        with pytest.raises(weightsync.Error, match="2 ranks by Megatron's tensor parallelism"):
            exported(torch.nn.Sequential(model), folder)
        with (
            weightsync.Publisher(model, checkpoints=folder) as publisher,
            pytest.raises(weightsync.Error, match="Megatron's own checkpoints"),
        ):
            publisher.save(1, state={})


@case()
def parameters_that_the_next_forward_pass_would_gather_are_refused(folder):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    overlap = dict.fromkeys(("overlap_param_gather", "use_distributed_optimizer"), True)
    with chunks_of("llama") as (model,):
        config = DistributedDataParallelConfig(overlap_grad_reduce=True, **overlap)
        wrapped = DistributedDataParallel(model.config, config, model)
        with pytest.raises(weightsync.Error, match="disable_forward_pre_hook"):
            exported(wrapped, folder)
        wrapped.disable_forward_pre_hook()
        assert_computes(exported(wrapped, folder), logits_of([model], TOKENS))


@case((1e4, 8.0), (1e4, 32.0), (5e5, 8.0))
def the_export_has_the_factor_of_llama_3s_rope(base, factor, folder):
    with chunks_of(
        "llama", rope_scaling=True, rope_scaling_factor=factor, rotary_base=base
    ) as chunks:
        found = exported(chunks, folder).model.rotary_emb.inv_freq
        torch.testing.assert_close(found, chunks[0].rotary_pos_emb.inv_freq, rtol=1e-4, atol=0)


@case()
def a_resume_that_megatrons_master_weights_would_undo_is_refused(folder):
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.optimizer.optimizer import Float16OptimizerWithFloat16Params

    with chunks_of("llama") as (model,):
        with weightsync.Publisher(model.bfloat16(), checkpoints=folder) as publisher:
            publisher.save(1, state={})
        assert weightsync.resume(folder, model) == 1
        inner = torch.optim.AdamW(model.parameters())
        with pytest.MonkeyPatch.context() as patches:  # it asks for CUDA tensors
            made = torch.tensor
            patches.setattr(torch, "tensor", lambda data, dtype, device: made(data, dtype=dtype))
            patches.setattr(torch.Tensor, "type", lambda _: "torch.cuda.BFloat16Tensor")
            Float16OptimizerWithFloat16Params(inner, OptimizerConfig(bf16=True), None, None)
        with pytest.raises(weightsync.CheckpointError, match="before you build the optimizer"):
            weightsync.resume(folder, model)


@pytest.mark.parametrize("name", [name for name in CASES if "4:" not in name])
def test_on_two_ranks(name):
    ranks.assert_passes(__name__, 2, name)


@pytest.mark.parametrize("name", [name for name in CASES if "4:" in name])
def test_on_four_ranks(name, monkeypatch):
    monkeypatch.setenv("ONLY_CASES", "4:")
    ranks.assert_passes(__name__, 4, name)
