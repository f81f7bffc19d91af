"""Which trainer has an engine, and which version a catch-up gives."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import outside
import weightsync
from outside import relaying, status, until
from plain import model, send, value_of

QUICK = {"timeout": 5}  # and so four looks a second


def restart(receive, receiver, **options):
    receiver.close()
    return receive(model(), listen=receiver.url, **options)


class Listing:
    """The function for `engines`. A trainer calls it before each look at its engines."""

    def __init__(self, *receivers):
        self.urls, self.calls = [each.url for each in receivers], 0

    def __call__(self):
        self.calls += 1
        return self.urls

    def await_catch_up(self):
        """By the third call from now, a whole look and its catch-up have ended."""
        enough = self.calls + 3
        until(lambda: self.calls >= enough)


def test_an_engine_catches_up_to_the_relays_version_from_its_second_trainer(
    receive, publish_to, stack
):
    receiver, trainer = receive(model()), model()
    relay = stack.enter_context(relaying(receiver.url, "--timeout=5"))
    for steps in (range(1, 6), (6, 7)):
        with weightsync.Publisher(trainer, engines=relay.url) as publisher:
            for step in steps:
                send(publisher, trainer, step)
    served = []
    receiver = restart(receive, receiver, on_commit=served.append)
    until(lambda: served)
    assert served == [7]


@pytest.mark.parametrize("how", ["rollback", "push"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_version_that_was_replaced_does_not_return_as_engines_restart(
    receive, stack, tmp_path, count, how
):
    receivers, trainer = [receive(model()) for _ in range(count)], model()
    listing = Listing(*receivers)
    publisher = weightsync.Publisher(trainer, engines=listing, checkpoints=tmp_path, **QUICK)
    stack.enter_context(publisher)
    for step in (1, 2):
        send(publisher, trainer, step, save=step == 1).wait()
    arguments = [tmp_path / "step-1", "--force"] if how == "push" else []
    assert outside.run(how, *arguments, *listing.urls).returncode == 0
    receivers = [restart(receive, each) for each in receivers]
    listing.await_catch_up()
    assert [each.version for each in receivers] == [None] * count

    send(publisher, trainer, 3).wait()
    last = restart(receive, receivers[0])
    until(lambda: last.version == 3)


def test_it_does_not_return_through_a_relay_that_restarts_too(receive, stack):
    receiver, trainer = receive(model()), model()
    with relaying(receiver.url, "--timeout=5") as relay:
        listing = Listing(relay)
        publisher = stack.enter_context(weightsync.Publisher(trainer, engines=listing, **QUICK))
        for step in (1, 2):
            send(publisher, trainer, step).wait()
        assert receiver.rollback() == 1
    receiver = restart(receive, receiver)
    stack.enter_context(relaying(receiver.url, "--timeout=5", listen=relay.url))
    listing.await_catch_up()
    assert (status(relay.url)["version"], receiver.version) == (None, None)


def test_a_relay_hands_on_a_push_that_closely_follows_a_push_to_its_engine(
    receive, publish_to, stack, tmp_path
):
    publisher = publish_to(trainer := model(), checkpoints=tmp_path)
    folders = [send(publisher, trainer, step, save=True).wait().checkpoint for step in (1, 2)]
    receiver = receive(model())
    relay = stack.enter_context(relaying(receiver.url))
    for folder, url in zip(folders, (receiver.url, relay.url), strict=True):
        assert outside.run("push", folder, url).returncode == 0
    receiver = restart(receive, receiver)
    until(lambda: receiver.version == 2)


def test_a_relay_that_restarts_leaves_its_engines_their_way_back(receive, publish_to, stack):
    receiver, trainer = receive(engine := model()), model()
    with relaying(receiver.url) as relay:
        publisher = publish_to(trainer, relay, **QUICK)
        for step in (1, 2):
            send(publisher, trainer, step).wait()
    stack.enter_context(relaying(receiver.url, listen=relay.url))
    until(lambda: status(relay.url)["version"] == 2)
    assert (receiver.rollback(), value_of(engine)) == (1, 1)


def test_a_replaced_trainer_is_fenced_through_a_relay_that_has_forgotten_it(
    receive, publish_to, stack
):
    receiver = receive(engine := model())
    with relaying(receiver.url) as relay:
        (old := publish_to(model(1), relay)).publish(1).wait()
        with weightsync.Publisher(model(2), engines=relay.url) as new:
            new.publish(2)
    stack.enter_context(relaying(receiver.url, listen=relay.url))
    with pytest.raises(weightsync.Fenced):
        old.publish(3).wait()
    assert value_of(engine) == 2


def test_a_replaced_trainer_takes_no_engine_that_has_restarted(receive, publish_to):
    receivers = [receive(model()), receive(model())]
    (old := publish_to(model(1), *receivers, require=1)).publish(1).wait()
    with weightsync.Publisher(model(2), engines=[each.url for each in receivers]) as new:
        new.publish(2)
    fresh = restart(receive, receivers[0])
    with pytest.raises(weightsync.Fenced, match="takes no further engine"):
        old.publish(3).wait()
    assert fresh.version is None


OTHER_TRAINER = """
import sys, time, weightsync
from plain import model, send
def listing():
    print("look", flush=True)
    return sys.argv[1]
publisher = weightsync.Publisher(trainer := model(), engines=listing, timeout=5)
for step in (1, 2):
    send(publisher, trainer, step).wait()
print("published", time.time(), time.monotonic(), flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def other_trainer(url, *prefix):
    """A process that has published steps 1 and 2. Its `clocks` are what it read then."""
    command = [*prefix, sys.executable, "-c", OTHER_TRAINER, url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(outside.__file__).parent, **pipes) as process:
        try:
            line = next(each for each in process.stdout if "published" in each)
            process.clocks = [float(each) for each in line.split()[-2:]]
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("clock", ["wall", "monotonic"])
def test_a_new_trainer_takes_over_from_one_whose_clock_was_ahead(receive, stack, clock):
    receiver, listing = receive(engine := model()), Listing()
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    ahead = "env", f"LD_PRELOAD={library}", "FAKETIME=+5m", "FAKETIME_DONT_FAKE_MONOTONIC=1"
    if clock == "monotonic":
        ahead = "unshare", "--time", "--monotonic=300", "--kill-child"
        if subprocess.run([*ahead, "true"], capture_output=True).returncode != 0:
            pytest.skip("it needs the right to make a time namespace")
    with other_trainer(receiver.url, *ahead) as dead:
        assert dead.clocks[0] > time.time() + 200 or dead.clocks[1] > time.monotonic() + 200
    publisher = stack.enter_context(weightsync.Publisher(model(7), engines=listing, **QUICK))
    publisher.publish(7).wait()
    listing.urls = [receiver.url]
    until(lambda: receiver.version == 7)
    assert value_of(engine) == 7 and publisher.publish(8).wait().engines


def test_a_trainer_that_was_frozen_during_a_rollback_does_not_undo_it(receive):
    receiver = receive(model())
    with other_trainer(receiver.url) as trainer:
        trainer.stdout.readline()
        trainer.send_signal(signal.SIGSTOP)
        assert receiver.rollback() == 1
        receiver = restart(receive, receiver)
        os.set_blocking(trainer.stdout.fileno(), False)
        trainer.stdout.readlines()
        os.set_blocking(trainer.stdout.fileno(), True)
        trainer.send_signal(signal.SIGCONT)
        for _ in range(4):
            assert trainer.stdout.readline()
        assert receiver.version is None


@pytest.mark.parametrize("kind", ["url", "relay", "receiver", "loader"])
def test_a_publisher_that_only_explains_changes_nothing(receive, stack, kind, transport):
    loaded, trainer = {}, model()
    engine = receive(loaded.update if kind == "loader" else model())
    if kind == "relay":
        target = stack.enter_context(relaying(engine.url)).url
    else:
        target = engine.url if kind == "url" else engine
    options = {"engines": target, "transport": transport}
    live = stack.enter_context(weightsync.Publisher(trainer, **options))
    send(live, trainer, 1).wait()
    before = status(engine.url)
    with weightsync.Publisher(model(9), run_id="another", **options) as onlooker:
        assert len(onlooker.explain().engines) == 1
        assert status(engine.url) | {"clock": 0} == before | {"clock": 0}
        send(live, trainer, 2).wait()
    send(live, trainer, 3).wait()
    assert engine.version == 3 and status(engine.url)["totals"]["failures"] == 0


def test_a_push_is_refused_after_a_catch_up_until_the_trainer_closes(receive, publish_to, tmp_path):
    receiver = receive(model())
    publisher = publish_to(model(1), receiver, checkpoints=tmp_path, **QUICK)
    checkpoint = publisher.publish(1, save=True).wait().checkpoint
    receiver = restart(receive, receiver)
    until(lambda: status(receiver.url)["trainer_connected"])
    assert "a live trainer holds" in outside.run("push", checkpoint, receiver.url).stderr
    publisher.close()
    assert outside.run("push", checkpoint, receiver.url).returncode == 0


def test_a_version_that_is_refused_takes_no_engine_over(receive, publish_to):
    receiver = receive(engine := model())
    (live := publish_to(model(1), receiver)).publish(1).wait()
    with pytest.raises(weightsync.NonFinite):
        publish_to(model(float("nan")), receiver).publish(2)
    live.publish(3).wait()
    assert (receiver.version, value_of(engine)) == (3, 1)
