"""torchao's optimizers, whose moments are quantised, on one rank and on two."""

import pytest
import torch
import torch.distributed as dist
import torchao.optim
from torch.distributed.tensor import DTensor

import models
import ranks
from reference import assert_same
from runs import Run
from wrappings import WRAPPINGS

KINDS = ["AdamW8bit", "AdamW4bit", "AdamWFp8"]
CASES = {}
case = ranks.adding_to(CASES)


def start(kind, way="plain", seed=0):
    """On two ranks, one shard of the embeddings is quantised and the other is not."""
    sizes = {"vocab_size": 127, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    model = models.llama(seed, **sizes)
    optimizer = getattr(torchao.optim, kind)
    return Run(WRAPPINGS[way](model), seed, lambda model: optimizer(model.parameters(), lr=0.01))


def train(run, steps):
    with torch.compiler.set_stance("force_eager"):  # compiling each step would take minutes
        return run.train(steps)


def moments(run):
    """Whole, and dequantised by torchao."""
    found = {}
    for i, parameter in enumerate(run.model.parameters()):
        for key in ("exp_avg", "exp_avg_sq"):
            moment = run.optimizer.state[parameter][key]
            local = moment._local_tensor if isinstance(moment, DTensor) else moment
            dense = local if type(local) is torch.Tensor else local.dequantize()
            if isinstance(moment, DTensor):
                shards = [None] * dist.get_world_size()
                dist.all_gather_object(shards, dense)
                dense = torch.cat(shards)
            found[f"{i}.{key}"] = dense
    return found


@case(("AdamW8bit", "fsdp2"), ("AdamW4bit", "fsdp2"), ("AdamWFp8", "ddp"))
def goes_on_bit_for_bit(kind, way, folder):
    first = start(kind, way)
    train(first, 2)
    held = (state["exp_avg"] for state in first.optimizer.state.values())
    assert any("OptimState" in str(type(getattr(each, "_local_tensor", each))) for each in held)
    first.save(folder, 2)
    losses = train(first, 2)
    second = start(kind, way, 1)
    assert second.resume(folder) == 2
    assert train(second, 2) == losses
    assert_same(moments(second), moments(first))


@case(("AdamW8bit", "fsdp2", "ddp"), ("AdamW4bit", "ddp", "fsdp2"), ("AdamWFp8", "ddp", "fsdp2"))
def loads_in_another_wrapping(kind, saved, way, folder):
    first, second = start(kind, saved), start(kind, way, 1)
    train(first, 2)
    first.save(folder, 2)
    second.resume(folder)
    found = moments(second)
    for name, expected in moments(first).items():
        error = expected.abs().max() * (0.15 if kind == "AdamW4bit" else 0.04)  # of one rounding
        torch.testing.assert_close(found[name], expected, rtol=0, atol=error.item())
        assert found[name].any()


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_goes_on_bit_for_bit(kind, tmp_path):
    goes_on_bit_for_bit(kind, "plain", tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(name):
    ranks.assert_passes(__name__, 2, name)
