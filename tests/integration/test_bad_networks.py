"""A trainer and two engines in three network namespaces. nftables drops packets."""

import contextlib
import subprocess

import pytest

from hosts import add, drop, make_network, needs_namespaces, on
from namespaces import ip, until
from peers import Peer

pytestmark = needs_namespaces


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_TOKEN", "t")
    make_network("trainer", "near", "far")
    with contextlib.ExitStack() as stack:

        def start(host, *words):
            if host == "trainer":
                words = "trainer", "auto", *words, "192.0.2.2:8001", "192.0.2.3:8001"
            else:
                words = "engine", "flip", "0.0.0.0:8001", 8002
            peer = stack.enter_context(contextlib.closing(Peer(*words, within=on(host))))
            assert peer.answer(60) == "ready"
            return peer

        yield start


def test_every_version_arrives_whole_while_packets_are_lost(start):
    engines, trainer = [start("near"), start("far")], start("trainer", "all", 60)
    drop("far", "numgen random mod 100 < 3 counter")
    for step in range(1, 16):
        assert trainer.ask(f"publish {step}", 130) == "ok"
        assert [engine.ask("check", 10) for engine in engines] == [str(step)] * 2
    rules = subprocess.check_output([*on("far"), "nft", "list", "ruleset"], text=True, timeout=60)
    assert rules.count("packets 0 ") < rules.count("packets ")


def test_a_partition_costs_one_deadline_and_the_engine_catches_up_after_it(start):
    near, far, trainer = start("near"), start("far"), start("trainer", "1", 2)
    assert trainer.ask("publish 1", 10) == "ok"
    drop("far", "ip version 4")
    for step in range(2, 6):
        assert trainer.ask(f"publish {step}", 10).startswith("partly")
        assert (near.ask("check", 10), far.ask("check", 10)) == (str(step), "1")
    drop("far", None)
    until(lambda: far.ask("check", 10) == "5", "the engine to catch up", 90)


def test_with_all_required_a_partition_changes_no_engine(start):
    near, far, trainer = start("near"), start("far"), start("trainer", "all", 2)
    assert trainer.ask("publish 1", 10) == "ok"
    drop("far", "ip version 4")
    assert "192.0.2.3" in trainer.ask("publish 2", 10)
    assert near.ask("check", 10) == far.ask("check", 10) == "1"
    drop("far", None)
    assert trainer.ask("publish 3", 10) == "ok"
    assert near.ask("check", 10) == far.ask("check", 10) == "3"


def test_an_engine_that_was_replaced_unseen_catches_up_and_takes_the_next_version(start):
    _, far, trainer = start("near"), start("far"), start("trainer", "all", 2)
    assert trainer.ask("publish 1", 10) == "ok"
    ip("-n switch link delete port3")  # the trainer never hears of its links' end
    far.kill()
    ip("netns delete far")
    add("far", 3)
    far = start("far")
    until(lambda: far.ask("check", 10) == "1", "the engine to catch up", 30)
    assert trainer.ask("publish 2", 10) == "ok"
