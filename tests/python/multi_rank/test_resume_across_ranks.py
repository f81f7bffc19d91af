"""Real ranks resume in every wrapping, and from each other's."""

import copy
import functools
import itertools
import json
import warnings
from unittest import mock

import hypothesis
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import models
import ranks
import weightsync
from draft_layers import save_with_draft_layer
from reference import assert_same, frozen
from runs import BUILDS, Run, flip_a_bit
from value_head import WithValueHead
from weightsync._checkpoints.state import places
from wrappings import WRAPPINGS, fsdp1, fsdp2

CASES = {}
case = ranks.adding_to(CASES)


def tensor_parallel(model):
    plan = {"up_proj": ColwiseParallel(), "gate_proj": ColwiseParallel()}
    for layer in model.model.layers:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        parallelize_module(layer.mlp, mesh, plan | {"down_proj": RowwiseParallel()})
    return model


WAYS = WRAPPINGS | {
    "ddp": functools.partial(WRAPPINGS["ddp"], find_unused_parameters=True),
    "fsdp1_mixed": functools.partial(fsdp1, mixed_precision=MixedPrecision(torch.bfloat16)),
    "fsdp1_zero2": functools.partial(fsdp1, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1_no_shard": functools.partial(
        fsdp1, use_orig_params=False, sharding_strategy=ShardingStrategy.NO_SHARD
    ),
    "fsdp2_columns": functools.partial(fsdp2, shard_placement_fn=lambda p: Shard(p.dim() - 1)),
    "tensor_parallel": tensor_parallel,
}
OPTIMIZERS = {
    "adamw": models.optimizer_for,
    "zero": lambda m: ZeroRedundancyOptimizer(m.parameters(), torch.optim.AdamW, lr=0.01),
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
}
MODELS = BUILDS | {"even": functools.partial(models.llama, hidden_size=24, intermediate_size=48)}


def start(way, build, seed, optimizer="adamw"):
    model = MODELS[build](seed)
    for scalar in (p for p in model.parameters() if p.dim() == 0):  # which FSDP is told to ignore
        scalar.register_hook(summed_over_ranks)
    return Run(WAYS[way](model), seed, OPTIMIZERS[optimizer])


def summed_over_ranks(gradient):
    dist.all_reduce(total := gradient.clone())
    return total


@case(
    *itertools.product(["ddp", "fsdp1", "fsdp1_flat", "fsdp2"], BUILDS, ["adamw"]),
    *itertools.product(["fsdp1_mixed", "fsdp1_zero2", "fsdp1_no_shard"], ["full"], ["adamw"]),
    ("compiled_fsdp2", "full", "adamw"),
    ("ddp", "full", "zero"),
    ("fsdp1", "full", "adafactor"),
)
def goes_on_bit_for_bit(way, build, optimizer, folder):
    first = start(way, build, 0, optimizer)
    first.train(2)
    first.save(folder, 2)
    losses = first.train(2)
    second = start(way, build, 1, optimizer)
    with torch.no_grad():
        models.loss_of(second.model, 0)  # which leaves FSDP with gathered copies
    assert second.resume(folder) == 2
    assert second.train(2) == losses
    assert second.state["seen"] == [100 + dist.get_rank() + i for i in range(4)]
    assert_same(second.local_tensors(), first.local_tensors())


def gathered(run):
    """By torch itself."""
    options = StateDictOptions(full_state_dict=True)
    weights, optimizer = get_state_dict(run.model, run.optimizer, options=options)
    moments = {f"{n}.{k}": t for n, each in optimizer["state"].items() for k, t in each.items()}
    return weights | moments, {group["lr"] for group in optimizer["param_groups"]}


ROUND = ["fsdp1", "fsdp2_columns", "fsdp1_flat", "tensor_parallel", "fsdp2", "ddp", "fsdp1"]


@case(*((a, b, "even") for a, b in itertools.pairwise(ROUND)), ("fsdp2", "fsdp1", "lora"))
def loads_in_another_wrapping(saved, way, build, folder):
    first, second = start(saved, build, 0), start(way, build, 1)
    if saved == "tensor_parallel":  # whose replicas need the same batches
        models.train_step(first.model, first.optimizer, 0)
    else:
        first.train(2)
    first.save(folder, 2)
    second.resume(folder)
    found, expected = gathered(second), gathered(first)
    assert_same(found[0], expected[0])
    assert found[1] == expected[1]


@case(("fsdp1_flat",), ("fsdp2",))
def loads_on_another_number_of_ranks(way, folder):
    alone = [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
    many = start(way, "full", 0)
    many.train(2)
    many.save(folder / "many", 2)
    one = start("plain", "full", 1)
    with pytest.warns(RuntimeWarning, match="there are 1 now.*generators, loader"):
        one.resume(folder / "many", group=alone)
    assert (one.state["seen"], int(next(iter(one.loader)))) == ([100, 101], 100 + dist.get_rank())
    assert_same(gathered(one)[0], gathered(many)[0])
    one.save(folder / str(dist.get_rank()), 2, group=alone)
    again = start(way, "full", 2)
    with pytest.warns(RuntimeWarning, match="saved by 1 ranks"):
        again.resume(folder / str(dist.get_rank()))
    assert_same(gathered(again)[0], gathered(many)[0])


@case(("fsdp1",), ("fsdp2",))
def a_foreign_folder_goes_in_and_a_whole_model_comes_out(way, folder):
    if dist.get_rank() == 0:
        with mock.patch.object(dist, "is_initialized", bool):  # as in a process of its own
            save_with_draft_layer(folder / "source")
    dist.barrier()
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder / "source")
    torch.manual_seed(0)
    model = WithValueHead(copy.deepcopy(expected))
    head = {f"v_head.{name}": t for name, t in frozen(model.v_head).items()}
    models.perturb(model.pretrained_model)
    model = (
        FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        if way == "fsdp1"
        else fully_shard(model)
    )
    with pytest.warns(RuntimeWarning, match=r"v_head\.\w+ is not in the checkpoint"):
        weightsync.resume(folder / "source", model, weights_only=True, strict=False)
    with weightsync.Publisher(model, checkpoints=folder / "run", skip="lm_head") as publisher:
        saved = publisher.save(1).wait().checkpoint
    files = (each / "model.safetensors" for each in (saved, folder / "source"))
    assert_same(*map(safetensors.torch.load_file, files))
    assert_same(safetensors.torch.load_file(saved / "extra.safetensors"), head)


@case()
def state_that_cannot_be_cut_anew_is_refused(folder):
    first = start("ddp", "full", 0, "adafactor")
    first.train(1)
    first.save(folder, 1)
    with pytest.raises(weightsync.Mismatch, match=r"row_var of .* fits only the ranks"):
        start("fsdp2", "full", 0, "adafactor").resume(folder)


@case()
def replicas_are_written_once_and_each_rank_keeps_its_own_buffers_and_values(folder):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(50, 50), torch.nn.BatchNorm1d(50))
    model[1].running_mean.fill_(dist.get_rank())
    with weightsync.Publisher(model, checkpoints=folder) as publisher:
        state = {"at": weightsync.PerRank(100 + dist.get_rank())}
        saved = publisher.save(1, state=state).wait().checkpoint
    files = map(safetensors.torch.load_file, saved.glob("resume/weights-*"))
    assert sorted(name for file in files for name in file) == sorted(dict(model.named_parameters()))
    model[1].running_mean.fill_(9)
    state = {"at": weightsync.PerRank(0)}
    weightsync.resume(folder, model, state=state)
    assert (state["at"].value - 100, model[1].running_mean[0]) == (dist.get_rank(),) * 2


@case(("marked",), ("unmarked",))
def what_only_looks_like_a_replica_stays_each_ranks_own(kind, folder):
    def stage(seed):
        torch.manual_seed(seed)
        model, own = (
            torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 9)) for _ in "ab"
        )
        optimizer = torch.optim.Adam(own.parameters())
        own(torch.rand(9)).sum().backward()
        optimizer.step()
        mark = weightsync.PerRank if kind == "marked" else lambda value: value
        tensors = model.state_dict() | {"moment": optimizer.state[own[1].weight]["exp_avg"]}
        return (
            model,
            {"own": mark(own), "optimizer": mark(optimizer)},
            tensors | own.state_dict(prefix="own"),
        )

    model, state, expected = stage(dist.get_rank())
    checkpoints = weightsync.Checkpoints(folder, export="none")
    with weightsync.Publisher(model, checkpoints=checkpoints) as publisher:
        publisher.save(1, state=state)
    model, state, found = stage(9)
    weightsync.resume(folder, model, state=state)
    assert_same(found, expected)


@case(*itertools.product(["fsdp1", "fsdp2"], ["adapter", "trainable"]))
def every_ranks_shard_of_an_adapter_is_in_the_file(way, export, folder):
    model, expected = (WAYS[way](models.with_lora(models.llama())) for _ in range(2))
    for each in (p for m in (model, expected) for p in m.parameters() if p.requires_grad):
        (each.to_local() if isinstance(each, DTensor) else each).data.fill_(dist.get_rank() + 1)
    checkpoints = weightsync.Checkpoints(folder, export=export) if dist.get_rank() == 0 else None
    with weightsync.Publisher(model, checkpoints=checkpoints) as publisher:
        saved = publisher.save(1).wait().checkpoint
    whole = gathered(Run(expected))[0].items()
    name = ".default" if export == "adapter" else "?"
    factors = {n.replace(name, ""): t for n, t in whole if "lora_" in n and n.endswith("weight")}
    assert_same(safetensors.torch.load_file(next(saved.glob("*.safetensors"))), factors)


@case()
def a_failure_on_one_rank_reaches_all(folder):
    is_last = dist.get_rank() == dist.get_world_size() - 1
    run = start("fsdp2", "full", 0)
    with weightsync.Publisher(run.model, checkpoints=folder) as publisher:
        with pytest.raises(weightsync.CheckpointError, match="without pickle"):
            publisher.save(1, state={"it": print if is_last else 1}).wait()
        with pytest.raises(weightsync.CheckpointError, match="Give it on all"):
            publisher.save(1, state={} if is_last else None)
        for step in (1, 2):
            saved = publisher.save(step, state=run.state).wait().checkpoint
    if is_last:
        flip_a_bit(saved / "resume" / f"weights-{dist.get_rank()}.safetensors")
    dist.barrier()
    with pytest.warns(RuntimeWarning, match="passing over step-2"):
        assert run.resume(folder) == 1
    with pytest.raises(weightsync.Mismatch, match="was not saved"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        weightsync.resume(folder, run.model, state=run.state | ({"more": 1} if is_last else {}))


@case()
def rank_0s_clock_decides_for_all_and_the_final_save_is_collective(folder):
    run = start("fsdp2", "full", 0)
    checkpoints = weightsync.Checkpoints(
        folder, every_minutes=1e-9 if dist.get_rank() else 60, final=True
    )
    with weightsync.Publisher(run.model, checkpoints=checkpoints) as publisher:
        for step in (1, 2):
            run.train(1)
            assert publisher.publish(step, state=run.state).wait().checkpoint is None
    assert json.loads((folder / "latest/resume/rank-1.json").read_text())["values"]["seen"] == [
        101,
        102,
    ]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("world", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_on_ranks(world, name):
    ranks.assert_passes(__name__, world, name)


@st.composite
def cuts_of(draw, tensor):
    """Pieces that cover it, as torch.chunk makes them."""
    parts = draw(st.integers(1, 4))
    shape, dim = tuple(tensor.shape), draw(st.integers(-1, tensor.dim() - 1))
    if dim < 0:
        chunks = tensor.flatten().chunk(parts)
        firsts = itertools.accumulate(map(len, chunks), initial=0)
        return [
            (places.ShardPlace(shape, at, len(c)), c) for at, c in zip(firsts, chunks, strict=False)
        ]
    packs, pieces = draw(st.integers(1, 2)), []
    for i in range(parts):
        own = [c for pack in tensor.chunk(packs, dim) for c in pack.chunk(parts, dim)[i : i + 1]]
        for piece in [torch.cat(own, dim)] if own else []:
            pieces.append(
                (places.ShardPlace(shape, 0, piece.numel(), ((dim, packs, parts, i),)), piece)
            )
    return pieces


@hypothesis.given(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.data())
def test_any_piece_is_made_from_any_others(shape, data):
    tensor = torch.arange(torch.Size(shape).numel()).view(shape).to(torch.int16)
    saved = data.draw(cuts_of(tensor))
    for place, expected in data.draw(cuts_of(tensor)):
        found = torch.full_like(expected, -1)
        places.fill(found, place, [each for each in saved if place.may_overlap(each[0])])
        assert torch.equal(found, expected)
