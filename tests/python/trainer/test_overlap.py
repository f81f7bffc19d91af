"""Engines receive a version while the CPU captures it, unless a refusal would harm them."""

import copy
from unittest import mock

import pytest
import torch

import models
import weightsync
from reference import assert_same
from weightsync._engine.slots import Slots


def has_begun_to_receive_nan(publisher, trainer):
    """An engine locates its slots when it begins to receive."""
    weight = trainer.model.norm.weight.data
    before, weight[0] = weight[0].item(), torch.nan
    with (
        mock.patch.object(Slots, "locate", autospec=True, side_effect=Slots.locate) as locate,
        pytest.raises(weightsync.NonFinite, match=r"model\.norm\.weight holds NaN"),
    ):
        publisher.publish(99)
    weight[0] = before
    return locate.called


def test_a_refused_version_that_had_begun_to_arrive_changes_nothing(receive, publish_to):
    trainer, engine = models.llama(), models.llama(1)
    receiver = receive(engine, swap="copy")
    publisher = publish_to(trainer, receiver, transport="tcp", delta=False)
    for step in range(3):
        publisher.publish(step).wait()
        served = copy.deepcopy(trainer)
        models.perturb(trainer)
        assert has_begun_to_receive_nan(publisher, trainer)
        assert receiver.version == step
        assert_same(engine, served)


def test_a_refused_version_does_not_cost_an_engine_its_rollback(receive, publish_to):
    trainer, engine = models.llama(), models.llama(1)
    receiver = receive(engine, swap="flip")
    publisher = publish_to(trainer, receiver, transport="tcp", delta=False)
    publisher.publish(1).wait()
    first = copy.deepcopy(trainer)
    models.perturb(trainer)
    publisher.publish(2).wait()
    assert not has_begun_to_receive_nan(publisher, trainer)
    assert receiver.rollback() == 1
    assert_same(engine, first)


def test_a_refused_first_version_does_not_take_an_engine_over(receive, publish_to):
    older, newer = models.llama(), models.llama(2)
    receiver = receive(models.llama(1), swap="copy")
    publisher = publish_to(older, receiver, transport="tcp", delta=False)
    publisher.publish(1).wait()
    assert not has_begun_to_receive_nan(publish_to(newer, receiver, transport="tcp"), newer)
    publisher.publish(2).wait()
    assert receiver.version == 2
