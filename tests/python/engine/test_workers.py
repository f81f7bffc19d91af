"""An engine of several workers, each on a thread of its own or in a process."""

import concurrent.futures
import contextlib
import random
import secrets
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import outside
import weightsync
from weightsync import Slot, Workers

SHAPE = (4, 12)


def columns(rank, count):
    width = SHAPE[1] // count
    return [Slot("w", torch.zeros(4, width), shape=SHAPE, offsets=(0, rank * width))]


def on_each(count, step):
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return [pool.submit(step, rank) for rank in range(count)]


@pytest.fixture
def start(receive):
    def start(count, **options):
        name, slots = secrets.token_hex(), [columns(rank, count) for rank in range(count)]
        started = on_each(
            count, lambda r: receive(slots[r], workers=Workers(r, count, name=name), **options)
        )
        return [each.result() for each in started], [each[0].tensor for each in slots]

    return start


@pytest.mark.parametrize("swap", ["copy", "in_place"])
def test_engines_of_several_workers_roll_back_together_or_not_at_all(
    start, publish_to, tmp_path, swap
):
    engines = [start(2, swap=swap, swap_timeout=0.3) for _ in range(2)]
    workers = [each for receivers, _ in engines for each in receivers]
    trainer = {"w": torch.zeros(SHAPE)}
    publisher = publish_to(trainer, *workers[::2], checkpoints=tmp_path, timeout=10)
    for step in (1, 2):
        trainer["w"].fill_(step)
        publisher.publish(step, save=True).wait()

    def served():
        for worker in workers:
            with worker.pin():
                pass
        return [weight.unique().item() for _, weights in engines for weight in weights]

    command = "rollback", workers[0].url, workers[2].url, "--from", tmp_path
    with workers[2].pin(), workers[3].pin():
        assert "nothing was rolled back" in outside.run(*command).stderr
    assert served() == [2] * 4
    done = outside.run(*command)
    assert served() == [1] * 4, done.stderr


@pytest.mark.parametrize("swap", ["copy", "in_place"])
@pytest.mark.parametrize("manual", [False, True])
def test_workers_that_drift_apart_compute_each_batch_on_one_version(
    start, publish_to, manual, swap
):
    receivers, weights = start(3, manual_commit=manual, swap=swap)
    collective, seen = threading.Barrier(3, timeout=30), [[], [], []]

    def serve(rank):
        chance, receiver = random.Random(rank), receivers[rank]
        while receiver.version is None or seen[rank][-1][0] != 30:
            time.sleep(chance.random() * 0.002)
            if manual:
                receiver.commit()
            with contextlib.nullcontext() if manual else receiver.pin():
                collective.wait()
                time.sleep(chance.random() * 0.002)
                seen[rank].append((receiver.version, weights[rank].unique().item()))

    trainer = {"w": torch.zeros(SHAPE)}
    publisher = publish_to(trainer, receivers[2])
    with concurrent.futures.ThreadPoolExecutor() as pool:
        serving = [pool.submit(serve, rank) for rank in range(3)]
        try:
            outside.until(lambda: all(seen))
            for step in range(1, 31):
                trainer["w"].fill_(step)
                publisher.publish(step).wait()
        except BaseException:
            collective.abort()
            raise
    assert [each.result() for each in serving] == [None] * 3
    assert seen[0] == seen[1] == seen[2]
    assert all((version or 0) == value for version, value in seen[0])
    assert len(set(seen[0])) > 10


@pytest.mark.parametrize("overlapping", [False, True])
def test_workers_refuse_the_same_batches_and_stay_in_step_through_failures_and_repairs(
    start, receive, publish_to, overlapping
):
    receivers, weights = start(3, swap="in_place")
    stubborn = receive({"w": torch.zeros(SHAPE)}, swap="in_place", swap_timeout=0.05)
    collective, seen = threading.Barrier(3, timeout=30), [[], [], []]

    def serve(rank):
        chance = random.Random(rank)
        with concurrent.futures.ThreadPoolExecutor(1) as finisher:
            while seen[rank][-1:] != [(6, 6)]:
                time.sleep(chance.random() * 0.002)
                pin = receivers[rank].pin()
                try:
                    seen[rank].append((pin.__enter__(), weights[rank].unique().item()))
                except weightsync.EngineError:
                    seen[rank].append("refused")
                    continue
                collective.wait()
                # Whether the next pin finds this one still open then differs between workers.
                finisher.submit(time.sleep, chance.random() * 0.001 * overlapping)
                released = finisher.submit(pin.__exit__)
                if not overlapping:
                    released.result()

    trainer = {"w": torch.zeros(SHAPE)}
    with concurrent.futures.ThreadPoolExecutor() as pool, stubborn.pin():
        serving = [pool.submit(serve, rank) for rank in range(3)]
        for step in range(1, 7):
            trainer["w"].fill_(step)
            with pytest.raises(weightsync.EngineError, match="gave up"):
                publish_to(trainer, receivers[0], stubborn).publish(0).wait()
            outside.until(lambda: seen[0][-1:] == ["refused"])
            publish_to(trainer, receivers[0]).publish(step).wait()
    assert [each.result() for each in serving] == [None] * 3
    assert seen[0] == seen[1] == seen[2]
    assert all(batch == "refused" or (batch[0] or 0) == batch[1] for batch in seen[0])


def test_no_worker_resumes_before_all_have_swapped(receive, publish_to):
    name, began, may_end = secrets.token_hex(), threading.Event(), threading.Event()
    hooks = [None, lambda step: (began.set(), may_end.wait(30))]
    started = on_each(
        2, lambda r: receive(columns(r, 2), workers=Workers(r, 2, name=name), on_commit=hooks[r])
    )
    update = publish_to({"w": torch.ones(SHAPE)}, started[0].result()).publish(1)
    assert began.wait(30)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pin = started[0].result().pin()
        pinning = pool.submit(pin.__enter__)
        assert not concurrent.futures.wait([pinning], 0.1).done
        may_end.set()
        assert pinning.result(30) == 1
        pin.__exit__()
    update.wait()


def test_a_hook_on_worker_0_that_outlasts_the_timeout_leaves_no_worker_serving(receive, publish_to):
    name, hooks = secrets.token_hex(), [lambda step: weightsync._native.advance_clock(5.2), None]
    started = on_each(
        2, lambda r: receive(columns(r, 2), workers=Workers(r, 2, name=name), on_commit=hooks[r])
    )
    with pytest.raises(weightsync.EngineError, match="timed out"):
        publish_to({"w": torch.ones(SHAPE)}, started[0].result(), timeout=2).publish(1).wait()
    for each in started:
        with pytest.raises(weightsync.EngineError, match="not whole"), each.result().pin():
            pass


def test_closing_worker_0_ends_a_swap_that_waits_on_another(start, publish_to):
    receivers, _ = start(2, manual_commit=True, swap_timeout=1000)
    update = publish_to({"w": torch.ones(SHAPE)}, receivers[0], timeout=1000).publish(1)
    outside.until(lambda: receivers[1].staged)
    receivers[0].close()
    with pytest.raises(weightsync.EngineError, match="closed"):
        update.wait(timeout=30)


def test_worker_0_can_see_a_staged_version_for_all(start, publish_to):
    receivers, weights = start(2, manual_commit=True)
    update = publish_to({"w": torch.ones(SHAPE)}, receivers[0]).publish(1)
    outside.until(lambda: receivers[0].staged)
    assert [each.result() for each in on_each(2, lambda r: receivers[r].commit())] == [True, True]
    assert all(weight.all() for weight in weights)
    update.wait()


def test_a_worker_that_keeps_a_pin_or_skips_one_is_named_and_none_commits(start, publish_to):
    receivers, weights = start(2, swap_timeout=0.1)
    publisher = publish_to({"w": torch.ones(SHAPE)}, receivers[0])
    with receivers[1].pin():
        with pytest.raises(
            weightsync.EngineError, match=r"worker 0: .* same pins; worker 1: .* open"
        ):
            publisher.publish(1).wait()
        with receivers[0].pin():
            pass
        with pytest.raises(weightsync.EngineError, match=r"worker 1: .* 1 pin\(s\) still open"):
            publisher.publish(2).wait()
    assert not any(weight.any() for weight in weights)
    publisher.publish(3).wait()
    assert [receiver.version for receiver in receivers] == [3, 3]


def test_the_commands_see_one_engine(start, publish_to, tmp_path):
    receivers, weights = start(4, token="secret")
    trainer, url = {"w": torch.randn(SHAPE)}, receivers[3].url
    saved = publish_to(trainer, checkpoints=tmp_path).save(5).wait().checkpoint
    assert outside.run("push", saved, url, "--token=secret").returncode == 0
    assert torch.equal(torch.cat(weights, 1), trainer["w"])
    assert outside.run("verify", saved, url, "--token=secret").returncode == 0
    assert outside.request(url, "/v1/weights", Authorization="Bearer secret")[1]["workers"] == 4
    weights[2][1, 1] += 1
    assert "w has changed" in outside.run("verify", url, "--token=secret").stdout


def test_only_worker_0_stands_for_an_engine_in_this_process(start, stack):
    receivers, weights = start(2, listen=None)
    trainer = {"w": torch.ones(SHAPE)}
    with pytest.raises(weightsync.EngineError, match="it is worker 1 of its engine"):
        weightsync.Publisher(trainer, engines=receivers[1])
    stack.enter_context(weightsync.Publisher(trainer, engines=receivers[0])).publish(1).wait()
    assert weights[1].all()


def test_a_hook_that_fails_on_one_worker_leaves_all_on_the_new_version(receive, publish_to):
    name, hooks = secrets.token_hex(), [None, lambda step: 1 / 0]
    started = on_each(
        2, lambda r: receive(columns(r, 2), workers=Workers(r, 2, name=name), on_commit=hooks[r])
    )
    with pytest.raises(weightsync.EngineError, match="worker 1: on_commit failed after the swap"):
        publish_to({"w": torch.ones(SHAPE)}, started[0].result()).publish(1).wait()
    assert [each.result().version for each in started] == [1, 1]


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"model": columns(2, 3)}, r"w \[4, 12\] leave a gap: none holds its element \[0, 6\]"),
        (
            {"model": columns(0, 1)},
            r"overlap: \[0:4, 0:6\] on worker 0 and \[0:4, 0:12\] on worker 1",
        ),
        ({"model": columns(2, 2)}, "worker 1: the slot .* falls outside w"),
        ({"model": {"w": "text"}}, "worker 1: expected a name and a tensor"),
        ({"swap": "in_place"}, 'worker 1 has swap="in_place", but worker 0 "copy"'),
        ({"count": 3}, "worker 1 counts 3 workers, and worker 0 2"),
    ],
)
def test_a_fault_at_construction_reaches_every_worker(receive, second, cause):
    name = secrets.token_hex()

    def construct(rank):
        options = {"model": columns(rank, 2)} | (second if rank else {})
        return receive(workers=Workers(rank, options.pop("count", 2), name=name), **options)

    for each in on_each(2, construct):
        with pytest.raises(weightsync.Error, match=cause):
            each.result()


@pytest.mark.parametrize(
    ("workers", "cause"),
    [
        (Workers(0, 2, name="absent 1", timeout=0.05), "worker 1 of 'absent 1' did not come"),
        (Workers(1, 2, name="absent 0", timeout=0.05), "worker 0 of 'absent 0' did not come"),
        (Workers(0, 2), "need a name"),
        (Workers(0, 2, address="engine-0"), "it has no port"),
        (Workers(0, 2, address="localhost:0"), "needs a fixed port"),
        (Workers(1, 2, address="engine-0:8002"), "listen must be an address that other hosts"),
        (Workers(2, 2), "no rank 2 among 2"),
        (Workers(0, 257), "1 to 256 workers"),
        ((0, 2), "must be a Workers"),
    ],
)
def test_workers_that_cannot_meet_say_why(receive, workers, cause):
    with pytest.raises(weightsync.Error, match=cause):
        receive(columns(0, 1), workers=workers)


def test_workers_on_one_host_may_meet_at_an_address(receive, publish_to):
    address, slots = f"localhost:{outside.free_port()}", [columns(rank, 2) for rank in range(2)]
    started = on_each(2, lambda r: receive(slots[r], workers=Workers(r, 2, address=address)))
    publish_to({"w": torch.ones(SHAPE)}, started[1].result()).publish(1).wait()
    assert all(each[0].tensor.all() for each in slots)


@pytest.mark.parametrize("host", ["0.0.0.0", "engine:8002", "http://engine", "two words", 7])
def test_a_data_host_that_no_trainer_could_dial_is_refused(receive, host):
    with pytest.raises(weightsync.Error, match="data_host must be a host's name or address"):
        receive(columns(0, 1), data_host=host)


SECOND_WORKER = """
import sys, torch, weightsync
slot = weightsync.Slot("w", torch.zeros(4, 6), shape=(4, 12), offsets=(0, 6))
with weightsync.Receiver([slot], listen=sys.argv[1], workers=weightsync.Workers(1, 2)):
    sys.stdin.read()
"""


def test_a_worker_that_freezes_or_dies_is_named_and_the_others_keep_their_version(
    receive, publish_to, stack
):
    with outside.dead_engine(accepts=False) as url:
        pass
    command = [sys.executable, "-c", SECOND_WORKER, url]
    second = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
    stack.callback(second.kill)
    slots, trainer = columns(0, 2), {"w": torch.ones(SHAPE)}
    first = receive(slots, listen=url, workers=Workers(0, 2))
    publisher = publish_to(trainer, first, timeout=3)
    publisher.publish(1).wait()

    second.send_signal(signal.SIGSTOP)
    trainer["w"].fill_(2)
    with pytest.raises(weightsync.EngineError, match="timed out"):
        publisher.publish(2).wait()
    assert first.version == 1 and (slots[0].tensor == 1).all()
    second.send_signal(signal.SIGCONT)
    publisher.publish(3).wait()

    second.kill()
    second.wait()
    with pytest.raises(weightsync.EngineError, match="worker 1: it has gone"):
        publisher.publish(4).wait()
    assert first.version == 3
    assert outside.request(url, "/ready")[0] == 503
    assert outside.request(url, "/v1/weights")[1]["state"] == "broken"
