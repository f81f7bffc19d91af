"""Checks that hold for the plugins of vLLM and of SGLang alike."""

import json
import subprocess
import sys
import urllib.request

import outside
import weightsync

# With no snapshot, a first pass over the buckets only checks the model, and the second sends it.
# This trainer stops once it has sent its first bucket.
STOPPING_TRAINER = """
import sys, time, transformers, weightsync
fractions = []
def stop_in_the_second_pass(done):
    if fractions != sorted(fractions):
        print("stopped", flush=True)
        time.sleep(600)
    fractions.append(done)
weightsync.Publisher._on_bucket = staticmethod(stop_in_the_second_pass)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
options = {"transport": "tcp", "snapshot": False, "token": sys.argv[3] or None}
weightsync.Publisher(model, engines=sys.argv[2], **options).publish(5).wait()
"""


def status_of(engine, token):
    flags = [f"--token={token}"] if token else []
    (status,) = json.loads(outside.run("status", "--json", *flags, engine.url).stdout)
    return status


def assert_outlives_a_trainer_that_dies_in_the_transfer(engine, versions, token=None):
    model = versions.trainer("full", "a")
    with weightsync.Publisher(model, engines=engine.url, token=token) as publisher:
        publisher.publish(4).wait()
    arguments = [versions.folder("full", "b"), engine.url, token or ""]
    command = [sys.executable, "-c", STOPPING_TRAINER, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        try:
            assert "stopped\n" in trainer.stdout
            outside.until(lambda: status_of(engine, token)["state"] == "staging")
        finally:
            trainer.kill()
    outside.until(lambda: status_of(engine, token)["last_error"])
    assert (engine.is_paused(), engine.version()) == (False, "4")
    versions.assert_computes(engine, model)
    versions.become(model, "b")
    with weightsync.Publisher(model, engines=engine.url, token=token) as publisher:
        publisher.publish(6).wait()
    versions.assert_computes(engine, model)


def assert_catches_up_after_a_restart(start, versions, token=None):
    """`start` starts an engine on the port that it is given."""
    model, port = versions.trainer("full", "a"), outside.free_port()
    with start(port) as first:
        publisher = weightsync.Publisher(model, engines=first.url, token=token)
        publisher.publish(7).wait()
    with publisher, start(port) as second:
        outside.until(lambda: second.version() == "7")
        versions.assert_computes(second, model)
        versions.become(model, "b")
        publisher.publish(8).wait()
        versions.assert_computes(second, model)


def assert_replicas_pass_versions_on(first, second, versions, caplog, token=None):
    """The second joins late, and then the two take a full version and a delta as a chain."""
    caplog.set_level("INFO", "weightsync")
    for transport in ("tcp", "rdma"):
        caplog.clear()
        model, urls = versions.trainer("full", "a"), [first.url]
        options = {"transport": transport, "fan_out": True, "delta": True, "token": token}
        with weightsync.Publisher(model, engines=urls.copy, **options) as publisher:
            whole = publisher.publish(1).wait().bytes_sent
            urls.append(second.url)
            outside.until(lambda: f"caught up with step 1, from {first.url}" in caplog.text)
            versions.assert_computes(second, model)
            versions.become(model, "b")
            for step, most in ((2, whole), (3, whole / 100)):
                report = publisher.publish(step).wait()
                assert report.bytes_sent <= most
                assert {engine.transport for engine in report.engines} == {transport}
                assert sum(engine.source is not None for engine in report.engines) == 1
                for engine in (first, second):
                    versions.assert_computes(engine, model)


def metrics_on(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30) as answer:
        lines = answer.read().decode().splitlines()
    return dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
