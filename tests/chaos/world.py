"""A trainer of two ranks and two engines. One engine is behind a proxy that injects faults."""

import collections
import contextlib
import random
import threading
import time

from peers import Peer
from wire import Wire

SLACK = 3.0  # for a busy machine
VERSION_BYTES = 3 * 2 * (128 << 10)
DELTA_BYTES = 6000  # at least

PHASES = ("handshake", "capture", "transfer", "staged", "swap", "reply", "idle", "catch-up")
FAULTS = ("kill trainer", "kill engine", "freeze trainer", "freeze engine", "disconnect", "corrupt")


def can_happen(phase, fault, transport):
    """In these phases no message is on its way, and over shm no connection passes the wire."""
    if phase not in ("capture", "swap", "idle"):
        return True
    return fault != "corrupt" and (fault != "disconnect" or transport != "shm" or phase == "swap")


class World:
    def __init__(self, number, transport, swap, require, place=None, *, seed):
        """The transport "delta" is tcp, with weights of which few change.

        With a `place`, the engines form a chain, in which the victim is "first" or "last".
        """
        self._place, self._other = place, 0 if place == "last" else 3
        self._timeout = 3.0 if transport == "rdma" else 1.0  # NIXL takes a second to start
        # To list slots, to shake hands with two engines, to link them, to stage and to commit.
        self._call_deadline = (6 if place else 5) * self._timeout + SLACK
        self._pin_deadline = self._timeout + 5 + SLACK  # in place, for a commit that never comes
        self._is_sparse = transport == "delta"
        transport = "tcp" if self._is_sparse else transport
        self._number, self._transport, self._swap, self._require = number, transport, swap, require
        self._chance = random.Random(seed)
        self.hits = collections.Counter()
        self._step = 0
        self._trigger = self._phase = self._fault = self._frozen = None
        self._struck = threading.Event()
        self._lock = threading.Lock()
        self._wire = Wire(self._host(1), self._host(2), self._tap)
        self._trainer = self._victim = None
        self._bystander = self._engine(self._other)
        self._usual = {}

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self._wire.close()
        peers = list(filter(None, (self._trainer, self._victim, self._bystander)))
        for peer in peers:
            peer.kill()
        for peer in peers:
            with contextlib.suppress(*[AssertionError] if failure else []):  # the first says more
                peer.close()

    def _host(self, last):
        return f"127.77.{self._number}.{last}"

    def _engine(self, host):
        wire = self._wire
        address = f"{self._host(host)}:{wire.port}"
        engine = Peer("engine", self._swap, address, wire.data_port, sparse=self._is_sparse)
        engine.on_hold = lambda: self._tap(("held", ""), b"")
        assert engine.answer(self._call_deadline) == "ready"
        return engine

    def _restart_victim(self):
        if self._victim:
            self._victim.close()
        self._victim = self._engine(2)

    def _start_trainer(self):
        urls = [f"{self._host(host)}:{self._wire.port}" for host in (1, self._other)]
        self._trainer = Peer(
            "trainer",
            self._transport,
            self._require,
            self._timeout,
            *urls,
            sparse=self._is_sparse,
            fans_out=bool(self._place),
        )
        self._trainer.on_hold = lambda: self._tap(("held", ""), b"")

    def _begin_publish(self, verb="publish"):
        self._step += 1
        self._trainer.tell(f"{verb} {self._step}")

    def _publish(self):
        self._begin_publish()
        return self._trainer.answer(self._call_deadline)

    def _served(self):
        return [each.ask("check", self._pin_deadline) for each in (self._victim, self._bystander)]

    def _heal(self):
        """One more version may fail because of the fault. The version after it must succeed."""
        if not self._victim or self._victim.is_killed:
            self._restart_victim()
        if not self._trainer or self._trainer.is_killed:
            if self._trainer:
                self._trainer.close()
            self._start_trainer()
            assert (outcome := self._trainer.answer(self._call_deadline)) == "ready", outcome
        # One that has been silent is not waited for, until it has been heard from.
        deadline = time.monotonic() + self._call_deadline + 10 * self._timeout
        failures = 0
        while (outcome := self._publish()) != "ok":
            failures += outcome.startswith("failed")
            assert failures < 2 and time.monotonic() < deadline, outcome
            time.sleep(0.05)
        assert self._served() == [str(self._step)] * 2

    def _least_holdings(self, peer, most):
        """Calls for a status come and go, and a spare snapshot stays for some versions."""
        least = peer.holdings()
        for _ in range(200 if most else 10):
            if most and all(least[kind] <= most[kind] for kind in most):
                break
            assert (outcome := self._publish()) == "ok", outcome
            time.sleep(0.02)
            least = {kind: min(count, least[kind]) for kind, count in peer.holdings().items()}
        return least

    def _require_no_leak(self):
        peers = {"trainer": self._trainer, "victim": self._victim, "bystander": self._bystander}
        for name, peer in peers.items():
            found = self._least_holdings(peer, self._usual.get(name))
            # Tasks that overlap only after a fault add a few kept threads, but only once.
            most_kept = {"kept threads": found["kept threads"] + 3}
            # So does UCX with connections, for an engine that first reads from the trainer then.
            if self._place and self._transport == "rdma":
                most_kept["descriptors"] = found["descriptors"] + 6
            usual = self._usual.setdefault(name, found | most_kept)
            assert all(found[kind] <= usual[kind] for kind in usual), (name, found, usual)

    def _corrupt(self, event, data):
        if (event, self._phase, self._transport) == (("ask", "stage"), "transfer", "shm"):
            first = (0x3000 + self._step % 0x1000).to_bytes(2, "little")
            for path in self._trainer.shared_files():
                with path.open("r+b", buffering=0) as file:
                    if path.stat().st_size == VERSION_BYTES and file.read(2) == first:
                        file.seek(self._chance.randrange(VERSION_BYTES // 2) * 2 + 1)
                        file.write(b"\x01")
                        self._bystander.thaw()
                        return data
            raise AssertionError("the snapshot was not found")
        # The wire itself goes by a message's head, so the byte is in the body where there is one.
        start = data.find(b"\r\n\r\n") + 4 if event[0] != "data" else 0
        at = self._chance.randrange(start if start < len(data) else 0, len(data))
        return data[:at] + bytes([data[at] ^ 1 << self._chance.randrange(8)]) + data[at + 1 :]

    def _tap(self, event, data):
        with self._lock:
            if not (self._trigger and self._trigger(event)):
                return data
            self._trigger = None
        verb, _, side = self._fault.partition(" ")
        peer = self._trainer if side == "trainer" else self._victim
        if verb == "kill":
            peer.kill()
        elif verb == "freeze":
            peer.freeze()
            self._frozen = peer
        elif verb == "disconnect":
            self._wire.cut()
        else:
            data = self._corrupt(event, data)
        self._struck.set()
        return data

    def _trigger_for(self, phase):
        if phase == "transfer" and self._transport == "tcp":
            size = DELTA_BYTES if self._is_sparse else VERSION_BYTES
            at = self._wire.passed + self._chance.randrange(size)
            return lambda event: event[0] == "data" and event[1] > at
        if phase == "transfer" and self._transport == "rdma":  # the frames, as reads pass no wire
            at = self._wire.passed + self._chance.randrange(1000)
            return lambda event: event[0] == "data" and event[1] > at
        calls = ("slots", "open", "attach")
        handshake = [(way, call) for way in ("ask", "answer") for call in calls]
        events = {
            "handshake": handshake,
            "transfer": [("ask", "stage")],
            "staged": [("answer", "stage"), ("ask", "commit")],
            "reply": [("answer", "commit")],
            "catch-up": [*handshake, ("ask", "stage"), ("answer", "stage"), ("ask", "commit")],
        }
        chosen = self._chance.choice(events.get(phase, [("held", "")]))
        return lambda event: event == chosen

    def _provoke(self, phase):
        """Returns whether the trainer owes an answer."""
        if phase == "handshake":
            self._trainer.close()
            with self._lock:
                self._trigger = self._trigger_for(phase)
                self._start_trainer()
            return True
        if phase == "catch-up":
            self._victim.kill()
            with self._lock:
                self._restart_victim()
                self._trigger = self._trigger_for(phase)
            return False
        self._trigger = self._trigger_for(phase)
        if phase == "idle":
            self._tap(("held", ""), b"")
            return False
        if (self._fault, phase, self._transport) == ("corrupt", "transfer", "shm"):
            self._bystander.freeze()  # or it may have verified the pages before they are struck
        if phase == "swap":
            self._victim.ask("hold", self._call_deadline)
        self._begin_publish("hold" if phase == "capture" else "publish")
        return True

    def _take_over_from_the_frozen(self, owes_an_answer):
        old, self._trainer = self._trainer, None
        try:
            self._heal()
            for _ in range(3):  # each of the old one's snapshots is served no more
                assert (outcome := self._publish()) == "ok", outcome
            old.thaw()
            if owes_an_answer:
                old.answer(self._call_deadline)
            for step in (4001, 4002):
                outcome = old.ask(f"publish {step}", self._call_deadline)
                assert outcome.startswith("failed"), outcome
            assert "a newer trainer" in outcome, outcome
            assert self._served() == [str(self._step)] * 2
        finally:
            old.close()

    def strike(self, phase, fault):
        if not self._usual:
            for _ in range(3):  # until the pool of snapshots is full
                self._heal()
            self._require_no_leak()
        self._phase, self._fault, self._frozen = phase, fault, None
        self._struck.clear()
        owes_an_answer = self._provoke(phase)
        assert self._struck.wait(self._call_deadline), "the phase was not reached"
        self.hits[phase] += 1

        is_long = self._chance.random() < 0.6
        if fault == "freeze engine" and is_long and not owes_an_answer:
            self._begin_publish()
            owes_an_answer = True
        elif (
            fault == "freeze trainer"
            and is_long
            and self._chance.random() < 0.5
            and phase != "handshake"
        ):
            self._take_over_from_the_frozen(owes_an_answer)
            owes_an_answer = False
        elif self._frozen and (fault == "freeze trainer" or not is_long):
            time.sleep(self._timeout * (1.2 if is_long else 0.1))
            self._frozen.thaw()
        if owes_an_answer:
            self._judge(self._trainer.answer(self._call_deadline))
        if fault == "freeze engine":
            self._victim.thaw()

        for engine in (self._victim, self._bystander):
            if not engine.is_killed:
                served = engine.ask("check", self._pin_deadline)
                assert served != "broken" or self._swap == "in_place"
        self._heal()
        self._require_no_leak()

    def _judge(self, outcome):
        if (self._fault, self._phase, self._transport) == ("corrupt", "transfer", "shm"):
            assert "does not match the trainer's digest" in outcome  # both engines share that byte
        elif "trainer" not in self._fault and self._require == "1":
            assert not outcome.startswith("failed"), outcome
        if outcome.startswith(("ok", "partly")) and "trainer" not in self._fault:
            assert self._bystander.ask("check", self._pin_deadline) == str(self._step)
        if outcome.startswith("failed") and self._phase == "handshake":
            self._trainer.kill()  # it has no publisher
