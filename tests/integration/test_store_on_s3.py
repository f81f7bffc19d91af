"""Stores on a real S3 server, behind a proxy that fails."""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch

import outside
import stores
import weightsync
from faulty_proxy import Proxy
from namespaces import until
from reference import assert_same
from stores import await_step, following, nudge, tensors

URL = "s3://bucket/a rün"


@pytest.fixture
def proxy(s3, monkeypatch):
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


def follower(model, url=URL):
    return weightsync.Receiver(model, listen=None, follow=url)


@pytest.mark.parametrize("fault", ["503", "cut", "slow", "stale"])
def test_every_version_arrives_whole_and_in_order_through_faults(fault, proxy, s3):
    chance, trainer, engine, steps = random.Random(0), tensors(0), tensors(1), []
    store = weightsync.Store(URL, anchor_every=3, keep_last=2)
    with (
        weightsync.Receiver(engine, listen=None, follow=URL, on_commit=steps.append) as receiver,
        weightsync.Publisher(trainer, store=store) as publisher,
    ):
        proxy.fault_for = lambda *_: fault if chance.random() < 0.2 else None
        for step in range(1, 9):
            nudge(trainer, step)
            publisher.publish(step).wait("stored")
            until(lambda step=step: receiver.version == step, f"step {step}", 120)
            assert_same(engine, trainer)
        proxy.fault_for = lambda *_: None
        # What a stale listing has hidden from one pruning is removed by the next.
        for step in (9, 10, 11):
            nudge(trainer, step)
            publisher.publish(step)
            await_step(receiver, step)
    assert steps == list(range(1, 12)) and len(proxy.faults) > 5
    records = [json.loads(s3.cat_file(each)) for each in s3.find(f"{URL}/versions")]
    assert [record["step"] for record in records] == [10, 11]
    assert len(s3.find(f"{URL}/anchors")) == 4


def test_a_file_that_is_uploaded_in_parts_survives_a_cut(proxy):
    trainer, engine, parts = tensors(0, 25_000), tensors(1, 25_000), itertools.count()
    proxy.fault_for = lambda _, path: "cut" if "partNumber" in path and next(parts) == 1 else None
    with weightsync.Publisher(trainer, store=URL) as publisher, follower(engine) as receiver:
        publisher.publish(1)
        until(lambda: receiver.version == 1, "the version", 120)
    assert proxy.faults == ["cut"]
    assert_same(engine, trainer)


def test_a_listing_of_several_pages_is_read_to_its_end(proxy, s3):
    s3.pipe({f"{URL}/versions/{1:016}-{'a' * 16}-{n:012}.delta": b"" for n in range(1100)})
    with weightsync.Publisher(tensors(0), store=weightsync.Store(URL, keep_last=None)) as publisher:
        publisher.publish(1)
    with follower(engine := tensors(1)) as receiver:
        await_step(receiver, 1)
    assert_same(engine, tensors(0))
    assert any("continuation-token" in path for _, path in proxy.requests)


@pytest.mark.parametrize("fault", ["503", "hang"])
def test_a_store_that_is_down_fails_the_version_in_time_and_the_run_goes_on(fault, proxy):
    trainer, engine = tensors(0, 4), tensors(1, 4)
    with (
        weightsync.Publisher(trainer, store=URL, timeout=2) as publisher,
        follower(engine) as receiver,
    ):
        publisher.publish(1).wait()
        proxy.fault_for = lambda method, _: fault if method == "PUT" else None
        start = time.monotonic()
        with pytest.raises(weightsync.StoreError, match="cannot store step 2: cannot write s3://"):
            publisher.publish(2).wait()
        assert time.monotonic() - start < 30
        proxy.fault_for = lambda *_: None
        nudge(trainer)
        assert publisher.publish(3).wait().stored == "anchor"
        await_step(receiver, 3)
    assert_same(engine, trainer)


def test_closing_does_not_wait_for_a_read_that_hangs(proxy):
    with weightsync.Publisher(tensors(), store=URL) as publisher:
        publisher.publish(1)
    proxy.fault_for = lambda _, path: "hang" if "safetensors" in path else None
    with follower(tensors()):
        until(lambda: proxy.faults, "the read")
        start = time.monotonic()
    assert time.monotonic() - start < 10


WRITER = """if True:
    import os, sys, torch, weightsync
    for line in sys.stdin:
        if os.fork() == 0:
            print(os.getpid(), flush=True)
            model = {"w": torch.zeros(5000, dtype=torch.bfloat16)}
            store = weightsync.Store(sys.argv[1], anchor_every=2, keep_last=1)
            with weightsync.Publisher(model, store=store) as publisher:
                for step in range(int(line), int(line) + 2):
                    model["w"][:2] = torch.tensor([step // 100, step % 100])
                    publisher.publish(step).wait()
            os._exit(0)
        print(os.wait()[1], flush=True)
"""


def test_a_writer_that_is_killed_at_each_request_leaves_a_store_that_the_next_continues(proxy):
    engine, seen = {"w": torch.zeros(5000, dtype=torch.bfloat16)}, []

    def note(step):
        seen.append((step, int(engine["w"][0]) * 100 + int(engine["w"][1])))

    command = [sys.executable, "-c", WRITER, URL]
    with (
        weightsync.Receiver(engine, listen=None, follow=URL, on_commit=note) as receiver,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as forks,
    ):
        for last in itertools.count():
            print(2 * last, file=forks.stdin, flush=True)
            writer, changes = int(forks.stdout.readline()), itertools.count()

            def kill(method, _, writer=writer, changes=changes, last=last):
                if method in ("PUT", "DELETE") and next(changes) == last:
                    os.kill(writer, signal.SIGKILL)
                    return "cut" if last % 2 else None

            proxy.fault_for = kill
            if int(forks.stdout.readline()) == 0 or last == 12:
                break
        proxy.fault_for = lambda *_: None
        print(1000, file=forks.stdin, flush=True)
        await_step(receiver, 1001)
        forks.stdin.close()
    assert last > 8 and len(seen) > 3 and sorted(set(seen)) == seen
    assert all(step == held for step, held in seen)


def test_a_truncated_object_is_named_and_the_next_anchor_repairs_the_engine(s3):
    trainer, engine = tensors(0), tensors(1)
    with weightsync.Publisher(trainer, store=weightsync.Store(URL, anchor_every=2)) as publisher:
        for step in (1, 2):
            nudge(trainer, step)
            publisher.publish(step).wait()
        (part,) = s3.find(f"{URL}/deltas")
        s3.pipe_file(part, s3.cat_file(part)[:-1])
        with follower(engine) as receiver:
            stores.await_error(receiver, f"s3://{part}: it is cut short")
            s3.rm_file(part)
            stores.await_error(receiver, f"s3://{part}: it is missing")
            assert_same(engine, tensors(1))
            publisher.publish(3)
            await_step(receiver, 3)
            assert following(receiver)["error"] is None
    assert_same(engine, trainer)


def test_wrong_credentials_and_a_misspelt_bucket_are_named_by_the_constructors(s3, monkeypatch):
    def assert_refused(url, text):
        for start in (
            lambda: weightsync.Publisher(tensors(), store=url),
            lambda: follower(tensors(), url),
        ):
            with pytest.raises(weightsync.StoreError, match=text):
                start()
        with outside.dead_engine(accepts=False) as engine:
            assert text in outside.run("relay", engine, "--follow", url).stderr

    assert_refused("s3://bukcet/run", "there is no bucket bukcet")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert_refused(URL, "the credentials are missing, or do not allow it")
    assert s3.ls("") == ["bucket"]


def test_credentials_that_are_replaced_during_the_run_are_read_again(proxy, tmp_path, monkeypatch):
    def use(name):
        keys = f"aws_access_key_id={name}\naws_secret_access_key={secret}"
        (tmp_path / "credentials").write_text(f"[default]\n{keys}\n")

    secret = os.environ["AWS_SECRET_ACCESS_KEY"]
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    use("tester")
    with weightsync.Publisher(tensors(rows=4), store="s3://bucket/team/run") as publisher:
        publisher.publish(1).wait()
        use("limited")
        proxy.expired = "Credential=tester/"
        assert publisher.publish(2).wait().stored == "delta"


def test_credentials_for_one_prefix_are_enough_and_the_commands_take_the_url(s3, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "limited")
    url, trainer, engine = "s3://bucket/team/store", tensors(0), tensors(1)
    with weightsync.Publisher(trainer, store=url) as publisher, follower(engine, url) as receiver:
        for step in (1, 2):
            nudge(trainer, step)
            publisher.publish(step)
            await_step(receiver, step)
        assert outside.run("rollback", url).returncode == 0
        await_step(receiver, 1)
    assert "intact, step 1" in outside.run("verify", f"{url}/anchors").stdout
