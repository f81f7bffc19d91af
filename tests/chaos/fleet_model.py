"""A model of a fleet, beside real trainers, engines, a relay and the commands.

The model knows one thing: which version is current. Every weight of a version has the value of its
step, and steps never repeat. Its argument is a loopback address of its own.
"""

import contextlib
import json
import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

import weightsync
from sequences import Machine, run_sequences

COMMAND = str(Path(sys.executable).with_name("weightsync"))
TIMEOUT = 5
TWO_LOOKS = 2 * TIMEOUT / 20
ENGINES = st.sampled_from((0, 1))


def weights(value):
    return torch.nn.ParameterDict({"w": torch.full((64,), float(value))}).requires_grad_(False)


def command(*arguments):
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True)


class CrashError(Exception):
    pass


class Engine:
    def __init__(self, address, swap):
        self.model, self.commits = weights(0), []
        self.previous = None  # the version that a rollback restores
        self.receiver = weightsync.Receiver(
            self.model, listen=address, swap=swap, swap_timeout=0.3, on_commit=self._note
        )

    def _note(self, _step):
        self.previous = self.commits[-1] if self.commits else None
        (value,) = self.model["w"].unique().tolist()
        self.commits.append(value)

    @property
    def value(self):
        return self.commits[-1] if self.commits else None


class Trainer:
    def __init__(self, urls, **options):
        self.model = weights(0)
        self.publisher = weightsync.Publisher(self.model, engines=urls, timeout=TIMEOUT, **options)

    def publish(self, step, value=None):
        self.model["w"].fill_(step if value is None else value)
        return self.publisher.publish(step, save=False).wait()

    def end(self, crashes):
        with contextlib.suppress(CrashError), self.publisher:
            if crashes:
                raise CrashError


class Fleet(Machine):
    host = "127.0.0.1"

    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        self.urls = [f"{self.host}:{port}" for port in (8001, 8002)]
        self.engines, self.trainers, self.relay = [], [], None
        self.step = 0
        self.current = None
        self.author = None  # the trainer that has sent the last version of any trainer
        self.offered_by = set()  # "trainer", "relay": who must hand the current version on
        self.way_back_is_kept = False
        self.saved = set()
        self.seen = [0, 0]  # of each engine's commits

    @initialize(
        is_relayed=st.booleans(),
        transport=st.sampled_from(("shm", "tcp")),
        second_swap=st.sampled_from(("flip", "flip", "copy", "in_place")),
    )
    def start(self, is_relayed, transport, second_swap):
        self.transport, self.swaps = transport, ("flip", second_swap)
        self.engines = [Engine(*each) for each in zip(self.urls, self.swaps, strict=True)]
        self.targets = [f"{self.host}:8100"] if is_relayed else self.urls
        if is_relayed:
            self.start_relay()
        self.start_trainer()

    def start_relay(self):
        flags = f"--listen={self.targets[0]}", f"--timeout={TIMEOUT}"
        self.relay = subprocess.Popen(
            [COMMAND, "relay", *self.urls, *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert self.relay.stdout.readline().startswith(b"Relaying")

    def kill_relay(self):
        with self.relay:
            self.relay.kill()

    def start_trainer(self):
        self.step += 1
        checkpoints = self.folder / f"run-{self.step}"
        self.trainers.append(
            Trainer(self.targets, transport=self.transport, checkpoints=checkpoints)
        )

    def teardown(self):
        for trainer in self.trainers:
            trainer.end(crashes=True)
        if self.relay:
            self.kill_relay()
        for engine in self.engines:
            engine.receiver.close()
        self.scratch.cleanup()

    def becomes_current(self, value, offered_by):
        """Until now, a catch-up may have brought the version before."""
        for i, engine in enumerate(self.engines):
            *before, last = engine.commits[self.seen[i] :]
            assert last == value and set(before) <= {self.current}, (i, engine.commits)
            self.seen[i] = len(engine.commits)
        self.current, self.offered_by = value, offered_by

    @invariant()
    def only_the_current_version_is_ever_committed(self):
        for i, engine in enumerate(self.engines):
            commits = engine.commits[self.seen[i] :]
            assert set(commits) <= {self.current}, (i, engine.commits, self.current)
            with engine.receiver.pin():
                assert engine.model["w"].unique().tolist() in ([0], [self.current])

    @rule(saves=st.booleans())
    def publish(self, saves):
        self.step += 1
        self.author = self.trainers[-1]
        self.author.model["w"].fill_(self.step)
        report = self.author.publisher.publish(self.step, save=saves).wait()
        if saves:
            self.saved.add((self.step, report.checkpoint.parent))
        self.becomes_current(self.step, {"trainer", "relay"} if self.relay else {"trainer"})
        self.way_back_is_kept = True

    @rule()
    def publish_twice(self):
        self.publish(saves=True)
        self.publish(saves=False)

    @rule()
    def save(self):
        self.step += 1
        self.trainers[-1].model["w"].fill_(self.step)
        self.trainers[-1].publisher.save(self.step).wait()

    @rule()
    def publish_nan(self):
        """It may use up the snapshot of the current version, or of the one before."""
        with contextlib.suppress(weightsync.NonFinite):
            self.trainers[-1].publish(self.step, torch.nan)
            raise AssertionError("NaN was published")
        if self.trainers[-1] is self.author:
            self.offered_by -= {"trainer"}
        self.way_back_is_kept = False

    @rule(through_relay=st.booleans())
    def push(self, through_relay):
        self.step += 1
        (folder := self.folder / f"pushed-{self.step}").mkdir()
        safetensors.torch.save_file(weights(self.step).state_dict(), folder / "model.safetensors")
        through_relay &= self.relay is not None
        done = command("push", folder, *(self.targets if through_relay else self.urls), "--force")
        assert done.returncode == 0, done.stderr
        self.becomes_current(self.step, {"relay"} if through_relay else set())
        # The version before may lie in a snapshot, which the status must then vouch for.
        self.way_back_is_kept = False

    @rule(pinned=st.none() | ENGINES)
    def roll_back(self, pinned):
        self.await_catch_up()
        goals = {engine.previous for engine in self.engines}
        goal = goals.pop() if len(goals) == 1 else None
        statuses = json.loads(command("status", "--json", *self.urls).stdout)
        is_held = all((status["previous"] or {}).get("held") for status in statuses)
        if goal is not None and self.way_back_is_kept and self.swaps[1] == "flip":
            assert is_held, statuses
        sources = [folder for step, folder in self.saved if step == goal]
        with contextlib.nullcontext() if pinned is None else self.engines[pinned].receiver.pin():
            done = command("rollback", *self.urls, *(f"--from={each}" for each in sources))
        if goal is None or pinned is not None or not (is_held or sources):
            assert done.returncode == 1 and "nothing was rolled back" in done.stderr, done
            self.way_back_is_kept &= not sources
            return
        assert done.returncode == 0, done.stderr
        self.becomes_current(goal, set())
        for engine in self.engines:
            engine.previous = None

    def await_catch_up(self):
        deadline = time.monotonic() + 60
        while self.offered_by and any(each.value != self.current for each in self.engines):
            self.only_the_current_version_is_ever_committed()
            if time.monotonic() > deadline:
                statuses = command("status", "--json", *self.urls, *self.targets).stdout
                raise AssertionError(
                    f"{self.offered_by} brought no step {self.current}: {statuses}"
                )
            time.sleep(0.01)
        for engine in self.engines:  # on_commit runs before the commit has ended
            with engine.receiver.pin():
                pass

    @rule(i=ENGINES)
    def restart_engine(self, i):
        self.engines[i].receiver.close()
        self.engines[i], self.seen[i] = Engine(self.urls[i], self.swaps[i]), 0
        self.await_catch_up()
        if not self.offered_by:
            time.sleep(TWO_LOOKS)  # for a catch-up that must not come

    @precondition(lambda self: self.relay)
    @rule()
    def restart_relay(self):
        self.kill_relay()
        self.start_relay()
        self.offered_by -= {"relay"}
        time.sleep(TWO_LOOKS)

    @rule(how=st.sampled_from(("closes", "crashes", "lives on")))
    def replace_trainer(self, how):
        ending = self.trainers[:-1] if how == "lives on" else list(self.trainers)
        for trainer in ending:
            self.trainers.remove(trainer)
            trainer.end(crashes=how == "crashes")
            if trainer is self.author:
                self.offered_by -= {"trainer"}
        self.start_trainer()

    # Only an engine that has had a version since the takeover can know of it.
    @precondition(lambda self: self.trainers[1:] == [self.author] and "trainer" in self.offered_by)
    @rule()
    def the_replaced_trainer_publishes(self):
        self.step += 1
        with contextlib.suppress(weightsync.Fenced):
            self.trainers[0].publish(self.step)
            raise AssertionError("the old trainer has published")

    @rule(crashes=st.booleans())
    def look(self, crashes):
        onlooker = Trainer(self.targets)
        assert len(onlooker.publisher.explain().engines) == len(self.targets)
        assert command("status", *self.urls, *self.targets).returncode == 0
        onlooker.end(crashes)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    Fleet.host = sys.argv[1]
    run_sequences(Fleet, quick=0, length=30)
