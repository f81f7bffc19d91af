"""Trainers on four ranks, in the meshes that torch and transformers build."""

import functools
import itertools

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ranks
import weightsync
from architectures import as_saved, assert_computes, build, logits_of
from lora_models import ALL, DORA, EXPERTS, trained
from reference import assert_same
from wrappings import fsdp1, fsdp2

CASES = {}
case = ranks.adding_to(CASES)


@functools.cache
def mesh_of(*names):
    return init_device_mesh("cpu", (2, 2) if len(names) == 2 else (4,), mesh_dim_names=names)


def check(model, architecture, expected, folder):
    for transport in ("shm", "tcp"):
        engine = build(architecture, seed=1)
        options = {"transport": transport, "checkpoints": folder / transport}
        with (
            ranks.engine_on_rank_0(engine) as url,
            weightsync.Publisher(model, engines=url, **options) as publisher,
        ):
            sent = publisher.publish(1).wait().bytes_sent
            report = publisher.publish(2, save=True).wait()
        whole = dict(weightsync.full_tensors(model))
        if dist.get_rank() == 0:
            assert sent == sum(t.nbytes for t in as_saved(engine).values())
            assert_same(whole, as_saved(engine, ties=whole))
            assert_computes(engine, architecture, expected)
            assert_computes(type(engine).from_pretrained(report.checkpoint), architecture, expected)
    check_resuming(model, whole, folder / "resumed")


@torch.no_grad()
def check_resuming(model, whole, folder):
    with weightsync.Publisher(model, checkpoints=folder) as publisher:
        publisher.save(1, state={})
    for parameter in model.parameters():
        parameter.zero_()
    assert weightsync.resume(folder, model) == 1
    assert_same(dict(weightsync.full_tensors(model)), whole)


def tensor_parallel(model, mesh):
    plan = {}
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            by_rows = name.endswith(("o_proj", "down_proj"))
            style = RowwiseParallel if by_rows else ColwiseParallel
            plan[f"{name}.base_layer"] = style()
            plan[f"{name}.lora_{'A' if by_rows else 'B'}.0"] = style()
    return parallelize_module(model, mesh, plan)


def by_last_dimension(parameter):
    return Shard(parameter.ndim - 1) if parameter.shape[-1] % 4 == 0 else None


WRAPS = {
    "hybrid": lambda model: fsdp2(model, mesh_of("replicate", "shard")),
    "hybrid_flat": lambda model: fsdp1(
        model,
        device_mesh=mesh_of("replicate", "shard"),
        sharding_strategy=torch.distributed.fsdp.ShardingStrategy.HYBRID_SHARD,
    ),
    "tensor": lambda model: tensor_parallel(model, mesh_of("tp")),
    "strided": lambda model: fsdp2(
        tensor_parallel(model, mesh_of("dp", "tp")["tp"]), mesh_of("dp", "tp")["dp"]
    ),
    "columns": lambda model: fsdp2(model, shard_placement_fn=by_last_dimension),
}


@case(*((wrap, "llama") for wrap in WRAPS), ("columns", "mixtral"), ("columns", "gpt2"))
def adapters_are_merged_on_the_shards(wrap, architecture, folder):
    model = trained(architecture, EXPERTS if architecture == "mixtral" else DORA)
    expected = logits_of(model, architecture)
    check(WRAPS[wrap](model), architecture, expected, folder)


@case()
def any_placement_of_uneven_tensors_gives_the_whole(folder):
    torch.manual_seed(0)
    placements = [Replicate(), Shard(0), Shard(1), Shard(2)]
    expected, sharded = {}, {}
    for shape in ((1, 2, 3), (5, 7, 9)):
        for each in itertools.product(placements, repeat=2):
            expected[name := f"{shape}{each}"] = torch.randn(shape)
            sharded[name] = distribute_tensor(expected[name], mesh_of("dp", "tp"), each)
    assert_same(dict(weightsync.full_tensors(sharded)), expected)
    pair = mesh_of("dp", "tp")["tp"].get_group()
    with pytest.raises(weightsync.Error, match="has shards on ranks outside the group"):
        weightsync.Publisher({name: sharded[name]}, group=pair)


PARALLEL = {
    "tensor": {"tp_size": 2, "fsdp_size": 2},
    "experts": {"tp_size": 2, "fsdp_size": 2, "ep_size": 2},
    "pipeline": {"pp_size": 4},
}


@case(*((kind,) for kind in PARALLEL))
def transformers_lays_the_model_out(kind, folder):
    architecture = "deep_and_tied" if kind == "pipeline" else "qwen3_moe"
    model = build(architecture)
    model.save_pretrained(folder / "base")
    dist.barrier()
    config = hf.distributed.DistributedConfig(**PARALLEL[kind])
    spread = type(model).from_pretrained(folder / "base", distributed_config=config)
    held = sum(getattr(p, "_local_tensor", p).numel() for p in spread.parameters())
    assert held < 0.6 * model.num_parameters()
    check(spread, architecture, logits_of(model, architecture), folder)


def as_stage(model, stage):
    """As torch's pipelining has people cut a model by hand."""
    inner = model.get_base_model()
    inner.model.layers[1 - stage] = None
    if stage == 0:
        inner.model.norm = inner.lm_head = None
    else:
        inner.model.embed_tokens = None
    return model


@case(("llama",), ("mixtral",))
def stages_add_up_to_the_model(architecture, folder):
    model = trained(architecture, EXPERTS if architecture == "mixtral" else DORA)
    expected, mesh = logits_of(model, architecture), mesh_of("pp", "dp")
    check(
        fsdp2(as_stage(model, mesh["pp"].get_local_rank()), mesh["dp"]),
        architecture,
        expected,
        folder,
    )


@case()
def stages_may_share_tied_embeddings_and_save_one_adapter(folder):
    model = trained("gemma3", ALL)
    expected, stage = logits_of(model, "gemma3"), dist.get_rank() // 2
    embeddings = model.get_input_embeddings()
    as_stage(model, stage).get_base_model().model.embed_tokens = embeddings
    check(model, "gemma3", expected, folder)
    with weightsync.Publisher(model, merge=False, checkpoints=folder) as publisher:
        saved = publisher.save(1).wait().checkpoint
        embeddings.weight.data[0, 0] += stage
        with pytest.raises(weightsync.Mismatch, match="tied weights must stay equal"):
            publisher.save(2)
    assert_computes(peft.PeftModel.from_pretrained(build("gemma3"), saved), "gemma3", expected)


@case()
def each_rank_may_hold_experts_of_its_own(folder):
    torch.manual_seed(0)
    experts = torch.nn.ModuleDict({str(i): torch.nn.Linear(3, 3) for i in range(4)})
    model = torch.nn.ModuleDict({"router": torch.nn.Linear(3, 4), "experts": experts})
    expected = model.state_dict()
    for index in set(experts) - {str(dist.get_rank())}:
        del experts[index]
    assert_same(dict(weightsync.full_tensors(model)), expected)


@case()
def stages_that_overlap_or_leave_a_gap_are_refused(folder):
    stage = dist.get_rank() % 2
    model = as_stage(trained("llama", ALL), stage)
    layers = model.get_base_model().model.layers
    del layers[1 - stage]  # which numbers the other one anew
    with pytest.raises(weightsync.Mismatch, match=r"stages overlap: ranks 0 and 1.*layers\.0"):
        weightsync.Publisher(model)

    layers[0] = None if stage else layers[0]
    with (
        ranks.engine_on_rank_0(build("llama")) as url,
        pytest.raises(weightsync.Mismatch, match=r"layers\.1.* is in the engine but not"),
    ):
        weightsync.Publisher(model, engines=url)
    with (
        weightsync.Publisher(model, checkpoints=folder) as publisher,
        pytest.raises(weightsync.CheckpointError, match=r"leave a gap.*layers\.1"),
    ):
        publisher.save(1).wait()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_on_four_ranks(name):
    ranks.assert_passes(__name__, 4, name)
