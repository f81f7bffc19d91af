"""Three trainer ranks to two and to four workers. Each case runs on four ranks."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import models
import outside
import ranks
import weightsync
from reference import weights_of
from weightsync import Slot
from wrappings import fsdp1, fsdp2

HALF = torch.bfloat16
HEAD, KV_HEADS = 8, 2
SIZES = {"hidden_size": 32, "intermediate_size": 44, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": KV_HEADS}


@functools.cache
def group_of(*members):
    return dist.new_group(members)


def sharded_on_three(model, wrap):
    group = group_of(0, 1, 2)
    if dist.get_rank() == 3:
        return None
    if wrap is fsdp1:
        return fsdp1(model, process_group=group)
    return fsdp2(model, mesh=DeviceMesh.from_group(group, "cpu"))


def publish(trainer, url, **options):
    """Returns the report on the trainer's ranks."""
    report = None
    if trainer is not None:
        with weightsync.Publisher(trainer, engines=url, group=group_of(0, 1, 2), **options) as one:
            report = one.publish(1, save="checkpoints" in options).wait()
    dist.barrier()
    return report


def as_an_engine_holds_it(state, rank, count):
    """One worker's parameters in the usual tensor-parallel layout, cut by torch."""
    held = {}
    for name, tensor in state.items():
        kind = name.split(".")[-2]
        if kind in ("k_proj", "v_proj"):
            heads = tensor.chunk(min(count, KV_HEADS))
            tensor = heads[rank * len(heads) // count]
        elif kind == "embed_tokens":
            tensor = torch.cat([tensor, tensor.new_zeros(-len(tensor) % 64, tensor.shape[1])])
        if kind in ("q_proj", "gate_proj", "up_proj", "embed_tokens"):
            tensor = tensor.chunk(count)[rank]
        elif kind in ("o_proj", "down_proj"):
            tensor = tensor.chunk(count, 1)[rank]
        for fused, parts in (("qkv", ("q", "k", "v")), ("gate_up", ("gate", "up"))):
            if kind.removesuffix("_proj") in parts:
                name = name.replace(kind, f"{fused}_proj")
        if kind != "lm_head":
            held[name] = torch.cat([held[name], tensor]) if name in held else tensor.contiguous()
    return held


def slots_for(held, config, rank, count):
    hidden, inner, vocabulary = config.hidden_size, config.intermediate_size, config.vocab_size

    def rows(name, tensor, total, share):
        return Slot(name, tensor, shape=(total, hidden), offsets=(share * len(tensor), 0))

    for name, tensor in held.items():
        if "qkv_proj" in name:
            own = max(KV_HEADS // count, 1) * HEAD
            q, k, v = tensor.split([hidden // count, own, own])
            yield rows(name.replace("qkv", "q"), q, hidden, rank)
            for letter, part in (("k", k), ("v", v)):
                share = rank * min(count, KV_HEADS) // count
                yield rows(name.replace("qkv", letter), part, KV_HEADS * HEAD, share)
        elif "gate_up_proj" in name:
            for word, part in zip(("gate", "up"), tensor.chunk(2), strict=True):
                yield rows(name.replace("gate_up", word), part, inner, rank)
        elif "o_proj" in name or "down_proj" in name:
            width = tensor.shape[1]
            yield Slot(name, tensor, shape=(hidden, width * count), offsets=(0, rank * width))
        elif "embed_tokens" in name:
            first = rank * len(tensor)
            real = tensor[: max(vocabulary - first, 0)]
            for tied in (name, "lm_head.weight"):
                yield Slot(tied, real, shape=(vocabulary, hidden), offsets=(first, 0))
        else:
            yield Slot(name, tensor)


def fused_slots_get_their_own_bytes(count, wrap, transport, swap, folder):
    model = models.with_lora(llama())
    state, config = weights_of(model, HALF), model.config
    trainer = sharded_on_three(model, wrap)
    group, rank = group_of(*range(4 - count, 4)), dist.get_rank() - (4 - count)
    with contextlib.ExitStack() as stack:
        url, size = None, 0
        if rank >= 0:
            expected = as_an_engine_holds_it(state, rank, count)
            held = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
            slots = list(slots_for(held, config, rank, count))
            size = sum(slot.tensor.nbytes for slot in slots if slot.name != "lm_head.weight")
            receiver = weightsync.Receiver(slots, listen="127.0.0.1:0", workers=group, swap=swap)
            url = stack.enter_context(receiver).url
        everyone = [None] * 4
        dist.all_gather_object(everyone, (url, size))
        url = everyone[-1][0]
        report = publish(trainer, url, transport=transport, checkpoints=folder)
        if rank >= 0:
            assert receiver.version == 1
            assert all(torch.equal(held[name], expected[name]) for name in expected)
        if dist.get_rank() == 0:
            assert report.bytes_sent == sum(size for _, size in everyone)
            assert outside.run("verify", report.checkpoint, url).returncode == 0
        dist.barrier()


def llama(seed=0):
    return models.llama(seed, **SIZES)


def mixtral(seed=0):
    torch.manual_seed(seed)
    config = transformers.MixtralConfig(
        **SIZES, vocab_size=68, num_hidden_layers=2, num_local_experts=3, num_experts_per_tok=2
    )
    return transformers.MixtralForCausalLM(config)


def loaded_with_tp_plan(build, folder):
    if dist.get_rank() == 0:
        build(seed=1).save_pretrained(folder)
    dist.barrier()
    # With fewer KV heads than workers, these two are replicated.
    plan = {f"model.layers.*.self_attn.{letter}_proj": "unit_colwise" for letter in "kv"}
    config = transformers.distributed.DistributedConfig(tp_plan=plan)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)


def parallelized_in_pairs(build, folder):
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("engine", "tp"))["tp"]
    plan = {f"*.layers.*.mlp.{kind}_proj": ColwiseParallel() for kind in ("gate", "up")}
    plan["*.layers.*.mlp.down_proj"] = RowwiseParallel()
    return parallelize_module(build(seed=1), mesh, plan)


def a_parallel_model_computes_what_the_trainer_does(load, build, engines, folder):
    engine = load(build, folder)
    tokens, model = torch.arange(10).view(2, 5), build()
    with torch.no_grad():
        expected = model(tokens).logits
        assert not torch.allclose(engine(tokens).logits, expected, atol=1e-2)
    sizes = [getattr(p, "_local_tensor", p).numel() for p in engine.parameters()]
    assert sum(sizes) < 0.8 * model.num_parameters()
    trainer = sharded_on_three(model, fsdp2)
    with weightsync.Receiver(engine, listen="127.0.0.1:0") as receiver:
        urls = [None] * 4
        dist.all_gather_object(urls, receiver.url)
        assert len(set(urls)) == engines
        publish(trainer, urls)
        with receiver.pin() as version, torch.no_grad():
            assert version == 1
            torch.testing.assert_close(engine(tokens).logits, expected, atol=1e-5, rtol=1e-5)
        dist.barrier()


CASES = {
    f"fused-{count}-{wrap.__name__}-{transport}-{swap}": functools.partial(
        fused_slots_get_their_own_bytes, count, wrap, transport, swap
    )
    for count in (2, 4)
    for wrap, swap in ((fsdp1, "copy"), (fsdp2, "in_place"))
    for transport in ("shm", "tcp")
} | {
    f"{load.__name__}-{build.__name__}": functools.partial(
        a_parallel_model_computes_what_the_trainer_does, load, build, engines
    )
    for load, build, engines in (
        (loaded_with_tp_plan, llama, 1),
        (loaded_with_tp_plan, mixtral, 1),
        (parallelized_in_pairs, llama, 2),
    )
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_on_every_rank(case):
    ranks.assert_passes(__name__, 4, case)
