"""A resumed data loader gives the samples of a run that never stopped, or is refused."""

import itertools

import accelerate
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import ranks
import weightsync

SAMPLES = list(range(8))
CASES = {}
case = ranks.adding_to(CASES)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def prepared(loader, **options):
    accelerate.state.AcceleratorState._reset_state()
    config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True, **options)
    return accelerate.Accelerator(cpu=True, dataloader_config=config).prepare(loader)


def by_epoch():
    return DistributedSampler(SAMPLES, num_replicas=1, rank=0)


LOADERS = {
    "torchdata": lambda: StatefulDataLoader(SAMPLES, 2, shuffle=True),
    "torchdata by epoch": lambda: StatefulDataLoader(SAMPLES, 2, sampler=by_epoch()),
    "torchdata's stream": lambda: StatefulDataLoader(Stream(), 2),
    "torchdata's stream with workers": lambda: StatefulDataLoader(Stream(), 2, num_workers=1),
    "in order": lambda: prepared(DataLoader(SAMPLES, 2)),
    "stream": lambda: prepared(DataLoader(Stream(), 2)),
    "seedable": lambda: prepared(DataLoader(SAMPLES, 2, shuffle=True), use_seedable_sampler=True),
    "by epoch": lambda: prepared(DataLoader(SAMPLES, 2, sampler=by_epoch())),
    "workers": lambda: prepared(DataLoader(SAMPLES, 2, sampler=by_epoch(), num_workers=1)),
}
UNRECORDED = {
    "shuffled": lambda: prepared(DataLoader(SAMPLES, 2, shuffle=True)),
    "seedable with workers": lambda: prepared(
        DataLoader(SAMPLES, 2, shuffle=True, num_workers=1), use_seedable_sampler=True
    ),
    "torch's sampler": lambda: StatefulDataLoader(SAMPLES, 2, sampler=RandomSampler(SAMPLES)),
}


def batches_of(loader, state):
    """With a draw from torch's generator at each step, as dropout makes."""
    while True:
        if type(loader) is StatefulDataLoader and hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(state["epoch"])
        for batch in loader:
            yield batch.tolist(), torch.rand(()).item()
        state["epoch"] += 1


def start(kind, seed):
    torch.manual_seed(seed)
    loader = LOADERS[kind]()
    state = {"loader": weightsync.PerRank(loader), "epoch": 0}
    return state, batches_of(loader, state)


def goes_on_as_if_it_had_never_stopped(kind, folder, stops=(1, 4, 6, 8)):
    model, expected = {"w": torch.ones(1)}, list(itertools.islice(start(kind, 0)[1], 14))
    state, batches = start(kind, 0)
    found = []
    for stop in stops:
        found += itertools.islice(batches, stop - len(found))
        # The second save is of a loader that has just been resumed.
        for name in ("stopped", "resumed"):
            place = folder / f"{name}-{stop}"
            with weightsync.Publisher(model, checkpoints=place) as publisher:
                publisher.save(stop, state=state)
            state, batches = start(kind, stop)
            assert weightsync.resume(place, model, state=state) == stop
    assert [*found, *itertools.islice(batches, 14 - len(found))] == expected
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_goes_on_as_if_it_had_never_stopped(kind, tmp_path):
    goes_on_as_if_it_had_never_stopped(kind, tmp_path)


@case(("seedable",), ("by epoch",), ("stream",))
def split_by_accelerate(kind, folder):
    goes_on_as_if_it_had_never_stopped(kind, folder, stops=(1, 2, 5))
    assert dist.get_world_size() == accelerate.PartialState(cpu=True).num_processes


@pytest.mark.parametrize("name", CASES)
def test_on_two_ranks(name):
    ranks.assert_passes(__name__, 2, name)


@pytest.mark.parametrize("kind", UNRECORDED)
def test_a_shuffle_that_is_not_recorded_is_refused_by_the_first_call(publish_to, tmp_path, kind):
    checkpoints = weightsync.Checkpoints(tmp_path, every=1000)
    publisher = publish_to({"w": torch.ones(1)}, checkpoints=checkpoints)
    with pytest.raises(weightsync.CheckpointError, match="would repeat some samples"):
        publisher.publish(1, state={"loader": UNRECORDED[kind]()})


def test_a_position_that_was_saved_without_its_epoch_is_refused(publish_to, tmp_path):
    class AsAnEarlierReleaseSavedIt:
        state_dict, load_state_dict = LOADERS["seedable"]().state_dict, print

    model = {"w": torch.ones(1)}
    publish_to(model, checkpoints=tmp_path).save(1, state={"a": AsAnEarlierReleaseSavedIt()}).wait()
    with pytest.raises(weightsync.Mismatch, match="saved without the epoch"):
        weightsync.resume(tmp_path, model, state={"a": LOADERS["seedable"]()})
    assert weightsync.resume(tmp_path, model, state={"a": LOADERS["in order"]()}) == 1


def test_a_call_that_does_not_save_leaves_a_loader_unstarted(publish_to, tmp_path):
    expected = next(start("torchdata", 0)[1])
    state, batches = start("torchdata", 0)
    before = torch.get_rng_state()
    publish_to({"w": torch.ones(1)}, checkpoints=tmp_path).publish(0, save=False, state=state)
    assert torch.equal(torch.get_rng_state(), before) and next(batches) == expected
