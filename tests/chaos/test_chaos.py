"""Seeded faults in real processes, while clients read every weight. CHAOS_FAULTS says how many."""

import collections
import concurrent.futures
import itertools
import os
import random

import pytest

from world import FAULTS, PHASES, World, can_happen

COUNT = int(os.environ.get("CHAOS_FAULTS", "72"))
SEED = int(os.environ.get("CHAOS_SEED", "0"))
WORLDS = list(itertools.product(("shm", "tcp"), ("flip", "copy", "in_place"), ("all", "1")))
WORLDS += [("delta", "flip", "all"), ("delta", "copy", "1"), ("delta", "in_place", "all")]
WORLDS += [("rdma", "flip", "all"), ("rdma", "in_place", "1"), ("rdma", "copy", "1", "first")]
WORLDS += [
    ("tcp", "flip", "1", "first"),
    ("tcp", "copy", "all", "last"),
    ("tcp", "in_place", "1", "first"),
    ("delta", "copy", "1", "first"),
]
WORLDS += [("delta", "flip", "1", "last"), ("rdma", "flip", "1", "last")]


def live_through(number):
    chance, setup = random.Random(SEED * 100 + number), WORLDS[number]
    with World(number, *setup, seed=chance.random()) as world:
        for turn in range(number, COUNT, len(WORLDS)):
            phase = PHASES[(number + turn // len(WORLDS)) % len(PHASES)]
            fault = chance.choice([each for each in FAULTS if can_happen(phase, each, setup[0])])
            try:
                world.strike(phase, fault)
            except AssertionError as error:
                raise AssertionError(f"{setup}, {fault} in {phase}: {error}") from error
        return world.hits


@pytest.mark.timeout(3600)
def test_no_fault_serves_a_wrong_weight_outlasts_a_deadline_or_leaks():
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        lives = [pool.submit(live_through, number) for number in range(len(WORLDS))]
    assert not (failures := [str(life.exception()) for life in lives if life.exception()]), (
        "\n".join(failures)
    )
    hits = sum((life.result() for life in lives), collections.Counter())
    print(dict(hits))
    assert hits.total() == COUNT and min(hits[phase] for phase in PHASES) >= COUNT // 20
