"""A tensor-parallel transformers model whose workers are on two hosts, and an FSDP2 trainer."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trustme

import outside
import parallel_peer
from hosts import drop, make_network, needs_namespaces, on, traffic
from namespaces import until

pytestmark = needs_namespaces
HOSTS = ("a", "b", "c", "d")
WORKERS = ("a", "a", "b", "b")
URL = "192.0.2.1:8001"
OPEN = {"listen": "0.0.0.0:8001", "data_port": 8010}


class Job:
    """The processes of one process group."""

    def __init__(self, stack, role, hosts, port):
        settings = os.environ | {
            "MASTER_ADDR": f"192.0.2.{HOSTS.index(hosts[0]) + 1}",
            "MASTER_PORT": str(port),
            "WORLD_SIZE": str(len(hosts)),
            "GLOO_SOCKET_IFNAME": "eth0",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(Path(outside.__file__).parent),
        }
        self._processes = []
        for rank, host in enumerate(hosts):
            process = subprocess.Popen(
                [*on(host), sys.executable, parallel_peer.__file__, role],
                env=settings | {"RANK": str(rank), "LOCAL_RANK": str(hosts[:rank].count(host))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            self._processes.append(stack.enter_context(process))
            stack.callback(process.kill)

    def _ask(self, method, arguments):
        for process in self._processes:
            print(json.dumps([method, arguments]), file=process.stdin, flush=True)
        return [json.loads(process.stdout.readline()) for process in self._processes]

    def call(self, method, **arguments):
        answers = self._ask(method, arguments)
        assert not any("error" in answer for answer in answers), answers
        return [answer["result"] for answer in answers]

    def error_of(self, method, **arguments):
        """The error, which must be the same in all processes."""
        (error,) = {answer.get("error") for answer in self._ask(method, arguments)}
        return error


class Cluster:
    def __init__(self, stack, folder):
        make_network(*HOSTS)
        self.engine = Job(stack, "worker", WORKERS, 29500)
        self.apart = Job(stack, "trainer", ("c", "d"), 29501)
        self.colocated = Job(stack, "trainer", ("a", "b"), 29502)
        parallel_peer.llama(1).save_pretrained(folder / "start")
        self.sizes = self.engine.call("load", folder=str(folder / "start"))
        authority = trustme.CA()
        authority.cert_pem.write_to_path(os.environ["WEIGHTSYNC_CA_FILE"])
        self.certificate = str(folder / "engine.pem")
        authority.issue_cert("192.0.2.1").private_key_and_cert_chain_pem.write_to_path(
            self.certificate
        )

    def bytes_on(self, host):
        return sum(size for size, place in zip(self.sizes, WORKERS, strict=True) if place == host)

    def assert_serves(self, step, logits):
        for version, found in self.engine.call("logits"):
            assert version == step
            torch.testing.assert_close(
                torch.tensor(found), torch.tensor(logits), atol=1e-4, rtol=1e-4
            )


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("WEIGHTSYNC_TOKEN", "t")
        patch.setenv("WEIGHTSYNC_CA_FILE", str(folder / "authority.pem"))
        yield Cluster(stack, folder)


@contextlib.contextmanager
def started(job, **options):
    job.call("start", **options)
    try:
        yield job
    finally:
        job.call("close")


def command(*arguments):
    words = [*on("c"), outside.COMMAND, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=120)


def traffic_of(action, link="eth0"):
    """What `action` returns, and the bytes that each host has received and sent during it."""
    before = {host: traffic(host, link) for host in HOSTS}
    result = action()
    return result, {
        host: [now - then for now, then in zip(traffic(host, link), before[host], strict=True)]
        for host in HOSTS
    }


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_each_host_gets_only_its_workers_slices(cluster, scheme):
    access = {"certificate": cluster.certificate} if scheme == "https" else {}
    with (
        started(cluster.engine, **OPEN, **access),
        started(cluster.apart, url=f"{scheme}://{URL}") as trainer,
    ):
        trainer.call("train")
        reports, moved = traffic_of(lambda: trainer.call("publish", step=1))
        cluster.assert_serves(1, trainer.call("logits")[0])
    assert (reports[0]["transport"], reports[0]["bytes"]) == ("tcp", sum(cluster.sizes))
    assert reports[0]["notes"] == []
    print({host: moved[host][0] / cluster.bytes_on(host) for host in "ab"}, moved)
    for host in "ab":
        assert 1 <= moved[host][0] / cluster.bytes_on(host) <= 1.05
    assert moved["a"][1] < cluster.bytes_on("b") / 50  # acknowledgements and control calls


def test_a_rank_and_a_worker_on_one_host_use_no_network(cluster):
    with started(cluster.engine, **OPEN), started(cluster.colocated, url=URL) as trainer:
        assert "4 of the 8 pairs of a rank and a worker share a host" in trainer.call("explain")[0]
        trainer.call("train")
        reports, on_loopback = traffic_of(lambda: trainer.call("publish", step=1), "lo")
        cluster.assert_serves(1, trainer.call("logits")[0])
        assert reports[0]["transport"] == "shm+tcp"
        for host in "ab":
            assert on_loopback[host][0] < cluster.bytes_on(host) / 50

        trainer.call("nudge")
        assert trainer.call("publish", step=2)[0]["bytes"] < sum(cluster.sizes) / 100
        cluster.assert_serves(2, trainer.call("logits")[0])


def test_a_replica_on_each_host_sends_no_weights_to_the_other(cluster):
    with (
        started(cluster.engine, **OPEN),
        started(cluster.colocated, url=URL, is_replicated=True) as trainer,
    ):
        assert "0.0 kB over tcp" in trainer.call("explain")[0]
        _, moved = traffic_of(lambda: trainer.call("publish", step=1))
        cluster.assert_serves(1, trainer.call("logits")[0])
    for host in "ab":
        assert moved[host][0] < cluster.bytes_on(host) / 50


def test_a_receiver_in_each_ranks_process_gets_the_shards_of_the_other_host(cluster):
    for listen in (None, "0.0.0.0:0"):
        assert cluster.apart.call("publish_in_process", listen=listen) == [True, True]
    error = cluster.apart.error_of("publish_in_process", listen="127.0.0.1:0")
    assert "give the Receiver listen=None" in error


def test_deltas_catch_up_and_the_commands_reach_every_worker(cluster, tmp_path):
    engine = cluster.engine
    with started(engine, **OPEN):
        with started(cluster.apart, url=URL, checkpoints=str(tmp_path), delta=True) as trainer:
            trainer.call("publish", step=1, save=True)
            first = trainer.call("logits")[0]
            trainer.call("nudge")
            assert trainer.call("publish", step=2, save=True)[0]["bytes"] < sum(cluster.sizes) / 100
            second = trainer.call("logits")[0]
            cluster.assert_serves(2, second)

            engine.call("close")
            engine.call("start", **OPEN)
            until(lambda: engine.call("version") == [2] * len(WORKERS), "the catch-up", 60)
        one, two = sorted(
            each for each in tmp_path.glob("*/model.safetensors") if not each.parent.is_symlink()
        )
        assert json.loads(command("status", "--json", URL).stdout)[0]["workers"] == len(WORKERS)
        assert command("verify", two.parent, URL).returncode == 0
        assert command("push", one.parent, URL).returncode == 0
        cluster.assert_serves(1, first)
        assert command("verify", two.parent, URL).returncode == 1
        assert command("rollback", URL, "--from", tmp_path).returncode == 0
        cluster.assert_serves(2, second)
        assert "for all 4 workers" in command("doctor", URL).stdout


def test_a_worker_that_the_trainer_cannot_reach_is_named_before_any_weights_move(cluster):
    with started(cluster.engine, **OPEN) as engine:
        drop("b", "tcp dport 8013")
        try:
            error = cluster.apart.error_of("start", url=URL, timeout=3)
            found = command("doctor", "--timeout=1", URL)
        finally:
            drop("b", None)
        assert "cannot reach worker 3 at 192.0.2.2" in error
        assert found.returncode == 1 and "worker 3 at 192.0.2.2" in found.stdout
        assert engine.call("version") == [None] * len(WORKERS)


def test_workers_on_several_hosts_cannot_listen_on_loopback(cluster):
    assert "the workers are on several hosts" in cluster.engine.error_of("start")
