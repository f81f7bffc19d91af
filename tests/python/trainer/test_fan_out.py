"""Replicas that pass a version on, and what happens when one of them fails."""

import contextlib
import logging
import threading

import pytest
import torch

import outside
import weightsync
from reference import assert_same
from stores import nudge
from wire import Wire

BYTES = 8 << 20


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(BYTES // 4, generator=generator).bfloat16() for name in "ab"}


class Replica:
    """A receiver behind a proxy. Chains follow the hosts' names, and so the replicas' numbers."""

    def __init__(self, stack, number, loads=None, **options):
        self.tap = lambda event, data: data
        self.model = weights(100 + number)
        outer, inner = f"127.78.0.{number + 1}", f"127.78.1.{number + 1}"
        self.wire = Wire(outer, inner, lambda event, data: self.tap(event, data))
        stack.callback(self.unplug)
        self.url = f"http://{outer}:{self.wire.port}"
        options |= {"listen": f"{inner}:{self.wire.port}", "data_port": self.wire.data_port}
        self.receiver = stack.enter_context(weightsync.Receiver(loads or self.model, **options))

    def unplug(self):
        with contextlib.suppress(OSError):
            self.wire.close()

    def halfway(self, act):
        """Passes the data of the next version to `act`, from its middle on."""
        middle = self.wire.passed + BYTES // 2

        def tap(event, data):
            return act(data) if event[0] == "data" and event[1] > middle else data

        self.tap = tap


@pytest.fixture
def chain(stack):
    def chain(count, swap=None, **options):
        replicas = [Replica(stack, number, swap=swap) for number in range(count)]
        urls = [replica.url for replica in replicas]
        options = {"transport": "tcp", "fan_out": True, "delta": False} | options
        model = weights(0)
        publisher = weightsync.Publisher(model, engines=lambda: urls, **options)
        return model, stack.enter_context(publisher), replicas, urls

    return chain


def publish(publisher, model, step, replicas):
    nudge(model, step)
    report = publisher.publish(step).wait()
    for replica in replicas:
        assert replica.receiver.version == step
        assert_same(replica.model, model)
    return report


def await_step(receiver, step):
    outside.until(lambda: receiver.version == step)


def sources(report):
    return [engine.source for engine in report.engines]


@pytest.mark.parametrize("transport", ["tcp", "rdma"])
def test_one_copy_leaves_the_trainer_as_explain_has_said(chain, transport):
    model, publisher, replicas, urls = chain(4, transport=transport)
    explanation = publisher.explain()
    assert sources(explanation) == [None, *urls[:3]]
    assert f"{urls[1]} gets it from {urls[0]} over {transport}" in str(explanation)
    for step in (1, 2):
        report = publish(publisher, model, step, replicas)
        assert report.bytes_sent == BYTES and sources(report) == [None, *urls[:3]]
    if transport == "tcp":
        assert all(2 * BYTES < replica.wire.passed < 2.01 * BYTES for replica in replicas)


def test_a_replica_passes_chunks_on_before_it_has_the_whole_version(chain):
    model, publisher, replicas, _ = chain(3)
    has_reached_the_last, waits = threading.Event(), []

    def wait(data):
        waits.append(has_reached_the_last.wait(30))
        return data

    def note(event, data):
        if event[0] == "data" and event[1] > BYTES // 4:
            has_reached_the_last.set()
        return data

    replicas[0].halfway(wait)
    replicas[2].tap = note
    assert publish(publisher, model, 1, replicas).bytes_sent == BYTES
    assert waits and all(waits)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("fault", ["dies", "stalls"])
def test_only_the_replica_after_a_failed_one_turns_to_the_trainer(chain, stack, victim, fault):
    model, publisher, replicas, urls = chain(4, ["in_place", None][victim], require=3, timeout=4)
    publish(publisher, model, 1, replicas)
    failing, has_ended = replicas.pop(victim), threading.Event()
    stack.callback(has_ended.set)

    def fail(_):
        failing.unplug() if fault == "dies" else has_ended.wait(60)
        return b""

    failing.halfway(fail)
    report = publish(publisher, model, 2, replicas)
    assert list(report.left_behind) == [urls.pop(victim)] and failing.receiver.version != 2
    assert "https" not in report.left_behind[failing.url]
    assert sources(report) == ([None, urls[0]] if victim == 0 else [None, None]) + [urls[1]]
    if fault == "dies":
        assert report.engines[victim].notes == (
            f"it got the version directly, as {failing.url} failed to pass it on",
        )
    assert sources(publish(publisher, model, 3, replicas)) == [None, *urls[:2]]


def test_a_delta_that_starts_again_is_applied_once_by_an_engine_with_a_loader(stack):
    def load_weights(tensors):
        loaded.update({name: tensor.clone() for name, tensor in tensors})

    def cut(event, data):
        if event[0] == "data" and event[1] > middle:
            first.unplug()
        return data

    model, loaded, first = weights(0), {}, Replica(stack, 0, loads=lambda _: None)
    urls = [first.url, Replica(stack, 1, loads=load_weights).url]
    options = {"transport": "tcp", "fan_out": True, "delta": True, "require": 1}
    with weightsync.Publisher(model, engines=urls, **options) as publisher:
        publisher.publish(1).wait()
        middle, first.tap = first.wire.passed + 40_000, cut
        nudge(model)
        (report,) = publisher.publish(2).wait().engines
    assert_same(loaded, model)
    assert 0 < report.bytes_sent < BYTES / 10


def test_the_version_after_a_rollback_leaves_the_trainer_once(chain):
    model, publisher, replicas, urls = chain(3, delta=True)
    for step in (1, 2):
        publish(publisher, model, step, replicas)
    assert [replica.receiver.rollback() for replica in replicas] == [1, 1, 1]
    report = publish(publisher, model, 3, replicas)
    assert BYTES < report.bytes_sent < 1.1 * BYTES and sources(report) == [None, *urls[:2]]


def test_no_replica_commits_unless_all_have_staged(chain):
    model, publisher, replicas, _ = chain(3, timeout=4)
    publish(publisher, model, 1, replicas)
    replicas[2].halfway(lambda _: replicas[2].unplug() or b"")
    with pytest.raises(weightsync.EngineError, match=replicas[2].url):
        publisher.publish(2).wait()
    assert [replica.receiver.version for replica in replicas] == [1, 1, 1]


def test_bytes_that_are_damaged_between_peers_are_never_served(chain, swap):
    model, publisher, replicas, urls = chain(3, swap)
    publish(publisher, model, 1, replicas)

    def damage(data):
        if len(data) < 1000 or b"WSF1" in data:  # only values, and no frame
            return data
        replicas[1].tap = lambda _, data: data
        return data[:500] + bytes([data[500] ^ 1]) + data[501:]

    replicas[1].halfway(damage)
    report = publish(publisher, model, 2, replicas)
    assert [engine.bytes_sent for engine in report.engines] == [BYTES, BYTES, 0]
    assert "wrong values from its peer" in report.engines[2].notes[0]
    assert sources(publish(publisher, model, 3, replicas)) == [None, *urls[:2]]


def test_a_replica_that_its_peer_cannot_reach_is_served_directly_and_tried_ever_less(chain):
    model, publisher, replicas, urls = chain(3, timeout=2)
    tries = []

    def drop_peers(event, data):
        if event == ("ask", "open_peer"):
            tries.append(event)
        # A peer's connection opens with a key alone, and the trainer has connected already.
        return b"" if event[0] == "data" and len(data) == 32 else data

    replicas[1].tap = drop_peers
    for step in range(1, 8):
        report = publish(publisher, model, step, replicas)
        assert sources(report) == [None, None, urls[1]] and report.bytes_sent == 2 * BYTES
        assert f"as {urls[0]} could not be linked to it" in report.engines[1].notes[0]
    assert len(tries) == 3
    replicas[1].tap = lambda _, data: data
    assert publish(publisher, model, 8, replicas).bytes_sent == BYTES


def test_a_late_joiner_gets_the_version_and_then_deltas_from_its_peers(chain, stack, caplog):
    caplog.set_level(logging.INFO, "weightsync")
    model, publisher, replicas, urls = chain(2, delta=True)
    publish(publisher, model, 1, replicas)
    late = [Replica(stack, number) for number in (2, 3)]
    urls += [replica.url for replica in late]
    for replica in late:
        await_step(replica.receiver, 1)
        assert_same(replica.model, model)
    report = publish(publisher, model, 2, replicas + late)
    assert report.bytes_sent < BYTES / 10 and sources(report) == [None, *urls[:3]]
    publisher.close()
    assert f"{urls[2]} has caught up with step 1, from http" in caplog.text
    assert f"{urls[3]} has caught up with step 1, from {urls[2]}" in caplog.text


def test_a_late_joiner_is_served_by_the_trainer_if_its_peer_has_drifted(chain, stack):
    model, publisher, replicas, urls = chain(1)
    publish(publisher, model, 1, replicas)
    replicas[0].model["b"][7] += 1
    urls.append((late := Replica(stack, 1)).url)
    await_step(late.receiver, 1)
    assert_same(late.model, model)


@pytest.mark.parametrize("flag", ["--fan-out", "--no-fan-out"])
def test_push_fans_out_if_it_is_told_to(stack, tmp_path, flag):
    with weightsync.Publisher(model := weights(0), checkpoints=tmp_path) as publisher:
        publisher.save(1)
    first, second = (Replica(stack, number) for number in range(2))
    done = outside.run("push", tmp_path / "latest", first.url, second.url, "--transport=tcp", flag)
    assert (f"(from {first.url} over tcp" in done.stdout) == (flag == "--fan-out")
    assert_same(second.model, model)


def test_engines_that_cannot_be_in_a_chain_say_why(chain):
    for options, cause in [
        ({"swap": "in_place", "transport": "rdma"}, "an engine that swaps in place, over rdma"),
        ({"transport": "shm"}, "the transport shm"),
    ]:
        model, publisher, replicas, _ = chain(2, **options)
        report = publish(publisher, model, 1, replicas)
        assert report.bytes_sent == 2 * BYTES
        assert report.engines[1].notes == (f"fan_out does not apply to {cause}",)


def test_by_default_engines_on_the_trainers_host_are_served_directly(receive, publish_to):
    def large():
        return {"w": torch.ones(5 << 20)}

    publisher = publish_to(large(), receive(large()), receive(large()), transport="tcp")
    assert sources(publisher.publish(1).wait()) == [None, None]


def test_wrong_settings_are_refused():
    with pytest.raises(weightsync.Error, match='fan_out must be "auto", True or False, not 2'):
        weightsync.Publisher(weights(0), fan_out=2)
    with pytest.raises(weightsync.Error, match="needs snapshot=True"):
        weightsync.Publisher(weights(0), fan_out=True, snapshot=False)
