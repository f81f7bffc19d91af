"""Whatever boxes vLLM's workers load, their slices make up an engine and hold those boxes."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import weightsync
from weightsync._plugin.slicing import extents_of, slices_of, within


def any_boxes(shape, workers, chance):
    """For each worker: nothing, an even split with replicas, or boxes that gap and overlap."""
    kind, axis = chance.choice(["unused", "split", "split", "any"]), chance.randrange(len(shape))
    whole = [(0, extent) for extent in shape]
    if kind == "split":
        parts = chance.choice([1, workers])
        cuts = [shape[axis] * i // parts for i in range(parts + 1)]
        ranges = [[(cuts[i % parts], cuts[i % parts + 1])] for i in range(workers)]
    else:
        ranges = [
            [tuple(sorted(chance.sample(range(shape[axis] + 1), 2))) for _ in range(count)]
            for count in chance.choices([0] if kind == "unused" else [0, 1, 2], k=workers)
        ]
    return [[(*whole[:axis], each, *whole[axis + 1 :]) for each in set(own)] for own in ranges]


@pytest.mark.parametrize("seed", range(12))
def test_each_worker_gets_every_box_that_it_loads(seed, stack):
    chance = random.Random(seed)
    workers = chance.randint(1, 3)
    shapes = [[chance.randint(4, 9) for _ in range(chance.randint(1, 3))] for _ in range(12)]
    weights = {str(i): torch.randn(shape) for i, shape in enumerate(shapes)}
    boxes = [any_boxes(shape, workers, chance) for shape in shapes]
    needs = [{i: each[w] for i, each in enumerate(boxes) if each[w]} for w in range(workers)]
    slices = [slices_of(worker, shapes, needs) for worker in range(workers)]
    loaded = [[] for _ in needs]

    def start(worker):
        slots = [
            weightsync.Slot(
                str(i), torch.empty(extents_of(box)), shape=shapes[i], offsets=[a for a, _ in box]
            )
            for i, box in slices[worker]
        ]
        return weightsync.Receiver(
            lambda named: loaded[worker].extend(tensor.clone() for _, tensor in named),
            slots=slots,
            listen="127.0.0.1:0",
            workers=weightsync.Workers(worker, workers, name=f"slicing-{id(needs)}"),
        )

    with ThreadPoolExecutor(workers) as pool:
        first, *_ = map(stack.enter_context, list(pool.map(start, range(workers))))
    with weightsync.Publisher(weights, engines=first.url) as publisher:
        publisher.publish(1).wait()
    for worker, own in enumerate(needs):
        held = list(zip(slices[worker], loaded[worker], strict=True))
        for index, box in [(i, each) for i in own for each in own[i]]:
            places = [(t, within(box, outer)) for (i, outer), t in held if i == index]
            (found,) = [tensor[place] for tensor, place in places if place is not None]
            assert torch.equal(found, weights[str(index)][tuple(slice(*each) for each in box)])


def test_workers_that_split_a_tensor_get_only_their_own_parts():
    needs = [{0: [((0, 4), (0, 3))]}, {0: [((0, 4), (3, 6))]}]
    assert [slices_of(worker, [[4, 6]], needs) for worker in (0, 1)] == [
        [(0, ((0, 4), (0, 3)))],
        [(0, ((0, 4), (3, 6)))],
    ]
