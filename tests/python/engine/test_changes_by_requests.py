"""Engines whose requests change the model while a version is on its way."""

import contextlib
import time

import pytest
import torch

import outside
import weightsync
from reference import assert_same


def linear(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(300, 300).bfloat16()


@contextlib.contextmanager
def without_bias(layer):
    """transformers does this while a row-parallel layer runs."""
    bias, layer.bias = layer.bias, None
    yield
    layer.bias = bias


def await_drain(receiver, update):
    """Returns once the version is staged, and waits for the caller's pin."""
    deadline = time.monotonic() + 30
    while not (receiver._native.has_live_swap() or update.done()):
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("delta", [False, True])
def test_a_tensor_that_is_missing_only_during_a_request_fails_no_version(
    swap, delta, receive, publish_to
):
    trainer, engine = linear(0), linear(1)
    receiver = receive(engine, swap=swap)
    publisher = publish_to(trainer, receiver, transport="tcp", delta=delta)
    for step in range(4):
        trainer.bias.detach()[step] += 1
        with receiver.pin(), without_bias(engine):
            update = publisher.publish(step)
            await_drain(receiver, update)
        report = update.wait()
        assert_same(engine, trainer)
    assert (report.bytes_sent < 1000) == delta
    with receiver.pin(), without_bias(engine):
        assert outside.request(receiver.url, "/v1/weights/verify", {})[1]["changed"] == []


def test_a_tensor_that_stays_missing_fails_the_version_before_anything_is_written(
    swap, receive, publish_to
):
    engine = linear(1)
    receiver = receive(engine, swap=swap)
    publisher = publish_to(linear(0), receiver)
    with receiver.pin():
        engine.bias = None
        update = publisher.publish(1)
        await_drain(receiver, update)
    with pytest.raises(weightsync.EngineError, match="gained, lost"):
        update.wait()
    with receiver.pin():
        assert torch.equal(engine.weight, linear(1).weight)


def test_verify_does_not_vouch_for_a_tensor_that_a_request_has_replaced(receive, publish_to):
    engine = linear(1)
    receiver = receive(engine)
    publish_to(linear(0), receiver).publish(1).wait()
    with receiver.pin(), without_bias(engine):
        engine.weight = torch.nn.Parameter(engine.weight + 1)
        assert outside.request(receiver.url, "/v1/weights/verify", {})[0] != 200


def test_a_delta_is_not_applied_to_a_tensor_that_was_replaced_after_its_check(receive, publish_to):
    trainer, engine = linear(0), linear(1)
    receiver = receive(engine, swap="copy")
    publisher = publish_to(trainer, receiver, transport="tcp", delta=True)
    publisher.publish(1).wait()
    trainer.bias.detach()[0] += 1
    with receiver.pin():
        update = publisher.publish(2)
        await_drain(receiver, update)
        engine.weight = torch.nn.Parameter(engine.weight + 1)
    with pytest.raises(weightsync.EngineError, match="has written to weight"):
        update.wait()
    publisher.publish(3).wait()
    assert_same(engine, trainer)
