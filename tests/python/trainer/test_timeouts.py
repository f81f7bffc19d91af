"""An update takes as long as it makes progress, and a peer that stalls costs one `timeout`."""

import concurrent.futures
import contextlib
import functools
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

import outside
import ranks
import weightsync
from tap import TAP, Tap

TIMEOUT = 1
GRACE = 5  # how much longer than the timeout a process waits for a peer that waits in turn
LATE = 20  # far beyond the timeout, and far short of the default drain timeout


def weights(value=0.0):
    return {f"w{number}": torch.full((4096,), float(value)) for number in range(256)}


BYTES = sum(tensor.nbytes for tensor in weights().values())


def holds(engine, value):
    return all(tensor.eq(value).all() for tensor in engine.values())


@pytest.fixture
def behind_slow_link(receive, stack):
    def start(engine, seconds, stalls_after=BYTES * 2, **options):
        port = outside.free_port()
        Tap(stack, BYTES / seconds, stalls_after).forward(port)
        return receive(engine, data_host=TAP, data_port=port, **options)

    return start


@contextlib.contextmanager
def request_in_flight(receiver, seconds):
    """Holds a pin on another thread, for that long or until the end of the block."""
    has_begun, must_end = threading.Event(), threading.Event()

    def run():
        with receiver.pin():
            has_begun.set()
            must_end.wait(seconds)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(run)
        assert has_begun.wait(LATE)
        try:
            yield
        finally:
            must_end.set()


@pytest.mark.parametrize(
    ("swap", "snapshot"), [("copy", True), ("in_place", True), ("copy", False)]
)
def test_a_slow_transfer_may_outlast_the_timeout(behind_slow_link, publish_to, swap, snapshot):
    receiver = behind_slow_link(engine := weights(), 3 * TIMEOUT, swap=swap)
    publisher = publish_to(
        weights(1), receiver, transport="tcp", snapshot=snapshot, timeout=TIMEOUT
    )
    assert sum(publisher.publish(1).wait().phases.values()) > 2 * TIMEOUT
    assert holds(engine, 1)


def test_a_transfer_that_stalls_times_out(behind_slow_link, publish_to):
    receiver = behind_slow_link(engine := weights(), 3 * TIMEOUT, stalls_after=BYTES / 2)
    update = publish_to(weights(1), receiver, transport="tcp", timeout=TIMEOUT).publish(1)
    with pytest.raises(weightsync.EngineError, match="timed out"):
        update.wait(timeout=LATE)
    assert holds(engine, 0)


@pytest.mark.parametrize("is_relayed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_paused_engine_waits_for_a_slower_one(behind_slow_link, receive, stack, is_relayed):
    url = receive(quick := weights(), swap="in_place").url
    if is_relayed:
        url = stack.enter_context(outside.relaying(url)).url
    seconds = 2 * TIMEOUT + GRACE * (3 if is_relayed else 2)
    urls = [url, behind_slow_link(slow := weights(), seconds).url]
    with weightsync.Publisher(weights(1), engines=urls, transport="tcp", timeout=TIMEOUT) as both:
        both.publish(1).wait()
    assert holds(quick, 1) and holds(slow, 1)


@pytest.mark.parametrize("swap", ["copy", "in_place"])
@pytest.mark.parametrize("is_relayed", [False, True])
def test_a_request_may_outlast_the_timeout(receive, stack, swap, is_relayed):
    receiver = receive(engine := weights(), swap=swap)
    url = stack.enter_context(outside.relaying(receiver.url)).url if is_relayed else receiver.url
    publisher = stack.enter_context(weightsync.Publisher(weights(1), engines=url, timeout=TIMEOUT))
    with request_in_flight(receiver, 3 * TIMEOUT):
        assert sum(publisher.publish(1).wait().phases.values()) > 2 * TIMEOUT
    assert holds(engine, 1)


@pytest.mark.parametrize(
    ("of_receiver", "of_publisher"), [({}, {"drain_timeout": 0.2}), ({"swap_timeout": 0.2}, {})]
)
def test_a_request_that_outlasts_the_drain_timeout_keeps_the_old_version(
    receive, publish_to, of_receiver, of_publisher
):
    receiver = receive(engine := weights(), **of_receiver)
    publisher = publish_to(weights(1), receiver, **of_publisher)
    with (
        request_in_flight(receiver, 2 * LATE),
        pytest.raises(weightsync.EngineError, match=r"1 pin\(s\) still open.*drain_timeout"),
    ):
        publisher.publish(1).wait(timeout=LATE)
    assert holds(engine, 0)


def test_a_load_gets_time_for_its_size(receive, publish_to):
    large = {"w": torch.zeros(1).expand(75_000_000)}  # 300 MB, which may take 3 s more

    def load_weights(tensors):
        list(tensors)
        time.sleep(2 * TIMEOUT)

    receiver = receive(load_weights)
    publish_to(large, receiver, timeout=TIMEOUT).publish(1).wait()
    assert receiver.version == 1
    with pytest.raises(weightsync.EngineError, match="timed out"):
        publish_to({"w": torch.zeros(1)}, receive(load_weights), timeout=TIMEOUT / 4).publish(
            2
        ).wait()


PINNED_ENGINE = """
import sys, torch, weightsync
receiver = weightsync.Receiver({"w": torch.zeros(4)}, listen="127.0.0.1:0")
with receiver.pin():
    print(receiver.url, flush=True)
    sys.stdin.read()
"""
TRAINER = f"""
import sys, torch, weightsync
publisher = weightsync.Publisher({{"w": torch.ones(4)}}, engines=sys.argv[1], timeout={TIMEOUT})
publisher.publish(1).wait()
"""


def start(stack, *arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen([sys.executable, "-c", *arguments], **pipes))
    stack.callback(process.kill)
    return process


def test_an_engine_that_freezes_while_it_drains_is_noticed(stack):
    engine = start(stack, PINNED_ENGINE)
    url = engine.stdout.readline().strip()
    with weightsync.Publisher({"w": torch.ones(4)}, engines=url, timeout=TIMEOUT) as publisher:
        update = publisher.publish(1)
        with pytest.raises(TimeoutError):
            update.wait(timeout=2 * TIMEOUT)
        engine.send_signal(signal.SIGSTOP)
        with pytest.raises(weightsync.EngineError, match="timed out"):
            update.wait(timeout=LATE)


@pytest.mark.parametrize("is_relayed", [False, True])
def test_a_trainer_that_freezes_while_the_engine_drains_blocks_no_pins_for_long(
    receive, stack, is_relayed
):
    receiver = receive({"w": torch.zeros(4)})
    url = stack.enter_context(outside.relaying(receiver.url)).url if is_relayed else receiver.url
    with request_in_flight(receiver, 10 * LATE):
        trainer = start(stack, TRAINER, url)
        outside.until(receiver._native.has_live_swap)
        trainer.send_signal(signal.SIGSTOP)
        outside.until(
            lambda: "during the drain" in (outside.status(receiver.url)["last_error"] or "")
        )
        with receiver.pin() as version:
            assert version is None


def test_ctrl_c_during_a_drain_ends_it_at_once(receive, stack):
    receiver = receive({"w": torch.zeros(4)})
    with request_in_flight(receiver, 10 * LATE):
        trainer = start(stack, TRAINER.replace(f"timeout={TIMEOUT}", "timeout=1000"), receiver.url)
        outside.until(receiver._native.has_live_swap)
        trainer.send_signal(signal.SIGINT)
        outside.until(lambda: outside.status(receiver.url)["last_error"])
    with receiver.pin() as version:
        assert version is None


def test_a_new_trainer_ends_the_drain_of_the_trainer_that_it_replaces(receive, publish_to):
    receiver = receive(engine := weights())
    old = publish_to(weights(1), receiver, timeout=10 * LATE)
    with request_in_flight(receiver, 10 * LATE):
        first = old.publish(1)
        outside.until(receiver._native.has_live_swap)
        second = publish_to(weights(2), receiver).publish(2)
        with pytest.raises(weightsync.Fenced):
            first.wait(timeout=LATE)
    second.wait()
    assert holds(engine, 2)


def test_close_does_not_wait_for_a_catch_up_to_drain(receive, stack):
    address = f"127.0.0.1:{outside.free_port()}"
    first = receive(weights(), listen=address)
    publisher = weightsync.Publisher(weights(1), engines=first.url, timeout=TIMEOUT)
    publisher.publish(1).wait()
    first.close()
    restarted = receive(weights(), listen=address, manual_commit=True)
    outside.until(lambda: restarted.staged)
    with concurrent.futures.ThreadPoolExecutor(1) as pool, contextlib.closing(restarted):
        pool.submit(publisher.close).result(LATE)


def ranks_wait_for_a_drain(kind, folder):
    engine, is_first = weights(), dist.get_rank() == 0
    with contextlib.ExitStack() as stack:
        engines = []
        if is_first:
            served = engine if kind == "slots" else lambda pairs: engine.update(dict(pairs))
            receiver = stack.enter_context(weightsync.Receiver(served, listen="127.0.0.1:0"))
            engines = [receiver.url if kind == "slots" else receiver]
        options = {"engines": engines, "timeout": TIMEOUT, "dtype": torch.float32}
        with weightsync.Publisher(weights(1), **options) as publisher:
            if is_first:
                stack.enter_context(request_in_flight(receiver, 2 * TIMEOUT + GRACE))
            publisher.publish(1).wait()
    assert holds(engine, 1) == is_first


CASES = {kind: functools.partial(ranks_wait_for_a_drain, kind) for kind in ("slots", "loader")}


@pytest.mark.parametrize("case", CASES)
def test_all_ranks_wait_while_an_engine_drains(case):
    ranks.assert_passes(__name__, 2, case)
