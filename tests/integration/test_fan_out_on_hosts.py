"""Replicas on several hosts, with default settings."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from hosts import drop, make_network, needs_namespaces, on, traffic
from namespaces import until

pytestmark = needs_namespaces
BYTES = 20 << 20
PEER = f"""if True:
    import json, sys, torch, weightsync
    engines, urls = {{}}, []
    trainer = {{"w": torch.zeros({BYTES // 4})}}
    publisher = None

    def listen(port):
        model = {{"w": torch.zeros({BYTES // 4})}}
        engines[port] = model, weightsync.Receiver(model, listen=f"0.0.0.0:{{port}}")

    def values():
        return [model["w"].unique().tolist() for model, _ in engines.values()]

    def publish(step):
        global publisher
        publisher = publisher or weightsync.Publisher(trainer, engines=lambda: urls, timeout=8)
        trainer["w"].fill_(step / 3)
        return [engine.source for engine in publisher.publish(step).wait().engines]

    for line in sys.stdin:
        print(json.dumps(eval(line)), flush=True)
"""


@pytest.fixture
def ask():
    hosts = "trainer", "a", "b", "c"
    make_network(*hosts)
    with contextlib.ExitStack() as stack:
        peers = {}
        for host in hosts:
            peers[host] = stack.enter_context(
                subprocess.Popen(
                    [*on(host), sys.executable, "-c", PEER],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=os.environ | {"WEIGHTSYNC_TOKEN": "secret"},
                )
            )
            stack.callback(peers[host].kill)

        def ask(host, expression):
            print(expression, file=peers[host].stdin, flush=True)
            return json.loads(peers[host].stdout.readline())

        yield ask


def test_a_version_leaves_the_trainer_once_and_enters_each_host_once(ask):
    def copies(action):
        """Returns what has left the trainer, and what has entered each of the other hosts."""

        def counters():
            return [traffic("trainer")[1], *(traffic(host)[0] for host in "abc")]

        before = counters()
        action()
        return [
            round((now - then) / BYTES, 1) for then, now in zip(before, counters(), strict=True)
        ]

    def add(host, port):
        ask(host, f"listen({port})")
        ask("trainer", f"urls.append('192.0.2.{'abc'.index(host) + 2}:{port}')")

    def join_late():
        add("c", 8001)
        until(lambda: ask("c", "values()") == [[2.0]], "the late joiner")

    for port in (8001, 8002):
        for host in "ab":
            add(host, port)
    assert copies(lambda: ask("trainer", "publish(6)")) == [1, 1, 1, 0]
    assert copies(join_late) == [0, 0, 0, 1]
    assert copies(lambda: ask("trainer", "publish(7)")) == [1, 1, 1, 1]

    # The hosts a and b no longer reach each other: first over links that stand, then for new ones.
    drop("b", "ip saddr 192.0.2.2")
    for step in (9, 12, 15):
        sources = ask("trainer", f"publish({step})")
        assert sources.count(None) == 2
        for host in "abc":
            assert {value for (value,) in ask(host, "values()")} == {step / 3}
