import itertools

import pytest

from weightsync._commands.bench.rounds import WARM_UP, medians, shuffled


@pytest.mark.parametrize("rounds", [7, 11])
@pytest.mark.parametrize("count", range(2, 10))
def test_each_way_runs_once_a_round_and_does_not_always_follow_the_same_one(count, rounds):
    orders = list(shuffled(range(count), rounds))
    assert [sorted(order) for order in orders] == [list(range(count))] * (WARM_UP + rounds)
    pairs = set(itertools.pairwise(itertools.chain(*orders[WARM_UP:])))
    for way in range(count):
        assert sum(after == way for _, after in pairs) > 1


def test_medians_keep_the_ways_apart_and_leave_out_the_warm_up():
    first, second = iter([99] * WARM_UP + [3, 1, 2]), iter([0] * WARM_UP + [10, 30, 20])
    assert medians([first.__next__, second.__next__], 3) == [2, 20]
