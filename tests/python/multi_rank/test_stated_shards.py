"""Real ranks publish, save and resume what they state with weightsync.Shard."""

import itertools
import random

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import ranks
import weightsync
from counted_walks import counted_walks
from reference import assert_same
from weightsync import Shard

CASES = {}
case = ranks.adding_to(CASES)


def whole_tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"rows": (7, 5), "cube": (4, 3, 6), "long": (300,), "wide": (33, 130), "scalar": ()}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def random_shards(tensors, seed):
    """Cuts each tensor anywhere, as boxes or ranges, and gives the pieces to the ranks at random.

    A rank leaves out some of the tensors of which it holds nothing.
    """
    chance, rank, shards = random.Random(seed), dist.get_rank(), []
    for name, whole in tensors.items():
        dim = chance.choice([None, *range(whole.ndim)])
        size = whole.numel() if dim is None else whole.shape[dim]
        cuts = sorted(chance.randint(0, size) for _ in range(dist.get_world_size() - 1))
        pieces = list(itertools.pairwise([0, *cuts, size]))
        chance.shuffle(pieces)
        (first, end), leaves_out = pieces[rank], chance.random() < 0.7
        if chance.random() < 0.15:
            shards.append(Shard(name, whole.clone()))
        elif first == end and leaves_out:
            continue
        elif dim is None:
            part = whole.reshape(-1)[first:end].clone()
            shards.append(Shard(name, part, shape=whole.shape, flat_offset=first))
        else:
            offsets = [first * (each == dim) for each in range(whole.ndim)]
            part = whole.clone().narrow(dim, first, end - first)  # which may be strided
            shards.append(Shard(name, part, shape=whole.shape, offsets=offsets))
    return shards


@case(("shm",), ("tcp",))
def any_tiling_reaches_an_engine_and_a_checkpoint_and_resumes_as_another(transport, folder):
    for seed in range(12):
        expected, served = whole_tensors(seed), whole_tensors(99)
        shards, own = random_shards(expected, seed), folder / str(seed)
        with (
            ranks.engine_on_rank_0(served) as url,
            weightsync.Publisher(
                shards, engines=[url], checkpoints=own, transport=transport
            ) as publisher,
        ):
            publisher.publish(1).wait()
            for each in (*expected.values(), *(shard.tensor for shard in shards)):
                each += 1
            with counted_walks() as walks:
                publisher.publish(2).wait()
            assert all(each is not shards for each in walks)
            publisher.save(2, state={}).wait()
        if dist.get_rank() == 0:
            assert_same(served, expected)
        assert_same(safetensors.torch.load_file(own / "latest/model.safetensors"), expected)
        fresh = random_shards(whole_tensors(98), seed + 50)
        assert weightsync.resume(own, fresh) == 2
        assert_same(dict(weightsync.full_tensors(lambda fresh=fresh: iter(fresh))), expected)


@case()
def an_optimizer_of_column_shards_resumes(folder):
    def start(seed):
        part = torch.nn.Parameter(whole_tensors(seed)["wide"][:, :65].clone() + dist.get_rank())
        shard = Shard("w", part, shape=(33, 130), offsets=(0, 65 * dist.get_rank()))
        return [shard], torch.optim.Adam([part])

    def step(shards, optimizer):
        shards[0].tensor.grad = shards[0].tensor.detach().sin()
        optimizer.step()

    first, second = start(0), start(1)
    step(*first)
    with weightsync.Publisher(first[0], checkpoints=folder) as publisher:
        publisher.save(1, state={"optimizer": first[1]})
    weightsync.resume(folder, second[0], state={"optimizer": second[1]})
    step(*first)
    step(*second)
    assert torch.equal(first[0][0].tensor, second[0][0].tensor)


@case()
def shards_that_do_not_tile_their_tensor_are_refused_by_name(folder):
    rank, part = dist.get_rank(), torch.zeros(4, 3)
    for where, text in [
        ({"shape": (4, 7), "offsets": (0, 4 * rank)}, r"w \[4, 7\] leave a gap of 4 elements"),
        ({"shape": (4, 5), "offsets": (0, 2 * rank)}, r"w \[4, 5\] overlap at \[0, 2\]"),
        ({"shape": (4, 6), "flat_offset": 11 * rank}, "overlap from element 11"),
        (
            {"shape": (4, 6)} | ({"flat_offset": 12} if rank else {"offsets": (0, 0)}),
            r"at \[2, 0\]",
        ),
        ({"shape": (4, 6 + rank), "offsets": (0, 3 * rank)}, r"w is \[4, 6\] F32 on one rank"),
    ]:
        with pytest.raises(weightsync.Mismatch, match=text):
            weightsync.full_tensors([Shard("w", part, **where)])
    with pytest.raises(weightsync.Mismatch, match="hold different values of w"):
        weightsync.full_tensors([Shard("w", part + rank)])


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(name):
    ranks.assert_passes(__name__, 2, name)


@pytest.mark.slow
def test_any_tiling_on_three_ranks(monkeypatch):
    monkeypatch.setenv("ONLY_CASES", "any_tiling")
    for name in (each for each in CASES if "any_tiling" in each):
        ranks.assert_passes(__name__, 3, name)


@pytest.mark.parametrize(
    ("where", "text"),
    [
        ({"shape": (4, 6)}, "only a part of w"),
        ({"shape": (4, 6), "offsets": (0, 4)}, r"\[4, 3\] at \[0, 4\] does not fit w"),
        ({"shape": (4, 6), "offsets": (0,)}, "does not fit w"),
        ({"shape": (4, 6), "flat_offset": 13}, "falls outside w"),
        ({"shape": (4, 6), "flat_offset": -1}, "of w cannot have the flat_offset"),
        ({"shape": (4.0, 6), "offsets": (0, 0)}, "of w cannot have the shape"),
        ({"offsets": (0, 0), "flat_offset": 0}, "of w has both"),
    ],
)
def test_a_shard_out_of_bounds_is_refused_at_once(where, text):
    with pytest.raises(weightsync.Error, match=text):
        Shard("w", torch.zeros(4, 3), **where)
