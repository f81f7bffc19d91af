"""The launcher that the tests on several ranks share."""

import os

import pytest
import torch.distributed as dist

import ranks


def fails_on_rank_1(folder):
    assert dist.get_rank() != 1, "as planned"


CASES = {
    "before": lambda folder: None,
    "fails": fails_on_rank_1,
    "dies": lambda folder: os._exit(1),
    "after": lambda folder: None,
}


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 3], ids=["forked", "torchrun"])
def test_a_case_that_fails_or_dies_fails_no_other(world):
    failures = ranks.failures_of(__name__, world)
    assert (failures["before"], failures["after"]) == (None, None)
    assert "on rank 1" in failures["fails"] and "as planned" in failures["fails"]
    assert "never ended" in failures["dies"]
