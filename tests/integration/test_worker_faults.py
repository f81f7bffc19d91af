"""An engine of two workers on two hosts, one of which is killed or cut off in each phase."""

import contextlib
import subprocess
import threading
import time

import pytest

from hosts import drop, make_network, needs_namespaces, on, traffic
from namespaces import until
from peers import PROGRAM, Peer

pytestmark = needs_namespaces
HOSTS = ("first", "second")
TIMEOUT = 1
DEADLINE = 3 * TIMEOUT + 5 + 8  # the grace period, and a busy machine
PHASES = ("idle", "capture", "transfer", "drain", "swap")


class World:
    def __init__(self, stack, swap):
        self._stack, self._swap = stack, swap
        self.step = 0
        self.start_engine()
        self.trainer = self.start("trainer", "trainer", "auto", "all", TIMEOUT, "192.0.2.1:8001")
        assert self.trainer.answer(DEADLINE) == "ready"

    def start(self, host, *words):
        return self._stack.enter_context(contextlib.closing(Peer(*words, within=on(host))))

    def start_worker(self, rank):
        words = "engine", self._swap, "0.0.0.0:8001", 8010, rank, 2, "192.0.2.1:8002"
        return self.start(HOSTS[rank], *words)

    def start_engine(self):
        self.workers = [self.start_worker(rank) for rank in range(2)]
        assert [worker.answer(DEADLINE) for worker in self.workers] == ["ready"] * 2

    def begin_publish(self, verb="publish"):
        self.step += 1
        self.trainer.tell(f"{verb} {self.step}")

    def publish(self):
        self.begin_publish()
        return self.trainer.answer(DEADLINE)

    def request(self):
        """Takes one pin on each live worker, which checks every weight. Returns what they serve."""
        alive = [worker for worker in self.workers if not worker.is_killed]
        for worker in alive:
            worker.tell("check")
        served = {worker.answer(DEADLINE) for worker in alive} - {"gone"}
        assert len(served - {"broken"}) <= 1, f"one request has seen the versions {served}"
        return served

    def strike_in(self, phase, victim, strike):
        """Begins a version, and calls `strike` in that phase of it."""
        struck = threading.Event()

        def strike_once():
            strike()
            struck.set()

        if phase == "idle":
            strike_once()
            self.begin_publish()
        elif phase == "capture":
            self.trainer.on_hold = strike_once
            self.begin_publish("hold")
        elif phase == "transfer":
            before = traffic(HOSTS[victim])[0]
            drop(HOSTS[victim], "tcp dport 8010-8011 quota over 100 kbytes")
            self.begin_publish()
            until(lambda: traffic(HOSTS[victim])[0] > before + 100_000, "the transfer", DEADLINE)
            strike_once()
        elif phase == "drain":
            pinned = threading.Barrier(3, timeout=DEADLINE)
            for worker in self.workers:
                worker.on_hold = lambda: (pinned.wait(), struck.wait(DEADLINE))
                worker.tell("pin")
            pinned.wait()
            self.begin_publish()
            time.sleep(1.5 * TIMEOUT)  # so that the drain has been renewed
            strike_once()
            served = {worker.answer(DEADLINE) for worker in self.workers} - {"gone"}
            assert served == {str(self.step - 1)}
        else:
            self.workers[victim].on_hold = strike_once
            self.workers[victim].ask("hold", DEADLINE)
            self.begin_publish()
        assert struck.wait(DEADLINE), "the phase was not reached"


@pytest.fixture
def stack(monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_TOKEN", "t")
    make_network(*HOSTS, "trainer")
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("swap", ["copy", "in_place"])
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("fault", ["kill", "cut off"])
def test_no_request_sees_two_versions(stack, swap, victim, fault):
    world = World(stack, swap)
    for phase in PHASES:
        until(lambda: world.publish() == "ok", f"a version before the fault in {phase}", 60)
        old = str(world.step)
        assert world.request() == {old}

        def strike():
            world.workers[victim].kill() if fault == "kill" else drop(HOSTS[victim], "ip version 4")

        world.strike_in(phase, victim, strike)
        for _ in range(10):
            world.request()
        outcome = world.trainer.answer(DEADLINE)
        assert outcome.startswith("failed"), (phase, outcome)
        served = world.request()
        if swap == "copy" and phase in ("idle", "capture", "transfer"):
            assert served == {old}, phase

        drop(HOSTS[victim], None)
        if fault == "kill":
            world.workers[1 - victim].kill()
            world.start_engine()
    until(lambda: world.publish() == "ok", "the last version", 60)
    assert world.request() == {str(world.step)}


def run_worker(host, rank, count, token="t"):
    words = "engine", "copy", "0.0.0.0:8001", "0", str(rank), str(count), "192.0.2.1:8002"
    command = [*on(host), "env", f"WEIGHTSYNC_TOKEN={token}", PROGRAM, *words]
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process):
    return process.communicate(timeout=30)[0]


def test_a_worker_with_another_token_is_refused_and_the_others_still_meet(stack):
    first = run_worker("first", 0, 2)
    assert "worker 0 has another token" in output_of(run_worker("trainer", 1, 2, "wrong"))
    assert output_of(run_worker("second", 1, 2)) == output_of(first) == "ready\n"


def test_a_wrong_count_of_workers_names_the_host(stack):
    for process in [run_worker("first", 0, 2), run_worker("second", 1, 4)]:
        assert "worker 1 at 192.0.2.2 counts 4 workers, and worker 0 2" in output_of(process)


def test_a_worker_that_worker_0_cannot_call_names_the_host(stack):
    drop("second", "ip daddr 192.0.2.2 tcp sport != 8002")
    for process in [run_worker("first", 0, 2), run_worker("second", 1, 2)]:
        assert "worker 1 at 192.0.2.2: worker 0 cannot call it" in output_of(process)
