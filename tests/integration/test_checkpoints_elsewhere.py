"""Checkpoints on a real S3 server, and of ranks on two hosts that share no folder."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import uuid

import pytest
import s3fs
import torch

import models
import outside
import weightsync
from namespaces import ip, until
from reference import assert_same
from runs import Run, names_in


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@pytest.fixture
def s3(tmp_path, monkeypatch):
    if os.environ["CONTAINERS"] == "namespaces":
        ip("link set lo up")
    ports = iter(free_ports(8))
    command = [shutil.which("weed"), "server", f"-dir={tmp_path}", "-ip=127.0.0.1", "-s3"]
    command += [
        "-ip.bind=127.0.0.1",
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=64",
        "-master.telemetry=false",
    ]
    for part in ("master", "volume", "filer", "s3"):
        port = next(ports)
        command += [f"-{part}.port={port}", f"-{part}.port.grpc={next(ports)}"]
    keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": uuid.uuid4().hex}
    keys |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in keys.items():
        monkeypatch.setenv(name, value)
    system = s3fs.S3FileSystem()

    def takes_files():
        assert server.poll() is None
        with contextlib.suppress(Exception), socket.create_connection(("127.0.0.1", port), 1):
            system.makedirs("bucket", exist_ok=True)
            system.pipe_file("bucket/probe", b"1")
            return True

    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            until(takes_files, "SeaweedFS", 120)
            yield system
        finally:
            server.kill()


def test_a_run_resumes_from_what_was_uploaded_to_s3(s3, tmp_path):
    first = Run(models.llama())
    checkpoints = weightsync.Checkpoints(tmp_path / "run", upload="s3://bucket/a rün", keep_last=1)
    with weightsync.Publisher(first.model, checkpoints=checkpoints) as publisher:
        for step in (1, 2):
            first.train(1)
            publisher.save(step, state=first.state)
    losses = first.train(2)
    s3.get("bucket/a rün", str(tmp_path / "fetched"), recursive=True)
    assert outside.run("checkpoints", tmp_path / "fetched", "--verify").stdout.count("intact") == 2
    second = Run(models.llama(1), seed=1)
    assert second.resume(tmp_path / "fetched") == 2
    assert second.train(2) == losses


RANK = """if True:
    import pathlib, sys, torch, torch.distributed as dist, weightsync
    from reference import assert_same
    from runs import BUILDS, Run
    from wrappings import fsdp1, fsdp2
    dist.init_process_group("gloo")
    folder, is_first = pathlib.Path(sys.argv[1]), dist.get_rank() == 0
    for build, snapshot in [("lora", True), ("full", False)]:
        first, engine = Run(fsdp2(BUILDS[build](0))), BUILDS["full"](1)
        first.train(2)
        with weightsync.Receiver(engine, listen="192.0.2.1:8001" if is_first else None, token="t"):
            options = {"engines": "192.0.2.1:8001", "token": "t", "snapshot": snapshot}
            saved = first.save(folder / build, 2, **options)
        assert saved.exists() == is_first
        if is_first:
            assert_same(type(engine).from_pretrained(saved), engine)
        whole = dict(weightsync.full_tensors(first.model))
        losses = first.train(2)
        second = Run(fsdp2(BUILDS[build](1)), seed=1)
        assert second.resume(folder / build) == 2 and second.train(2) == losses
        other = Run(fsdp1(BUILDS[build](2)))
        other.resume(folder / build)
        assert_same(dict(weightsync.full_tensors(other.model)), whole)
    if is_first:
        torch.save(whole, folder / "whole.pt")
    dist.destroy_process_group()
"""


@pytest.mark.skipif(os.environ.get("CONTAINERS") != "namespaces", reason="it makes namespaces")
def test_ranks_on_hosts_that_share_no_folder_publish_save_and_resume(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "run", "/run"], check=True, timeout=60)
    for host in (0, 1):
        ip(f"netns add host{host}")
    ip("link add eth0 netns host0 type veth peer name eth0 netns host1")
    settings = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    settings |= {"GLOO_SOCKET_IFNAME": "eth0", "PYTHONPATH": os.path.dirname(models.__file__)}
    with contextlib.ExitStack() as stack:
        ranks = []
        for host in (0, 1):
            ip(f"-n host{host} address add 192.0.2.{host + 1}/24 dev eth0")
            for link in ("eth0", "lo"):
                ip(f"-n host{host} link set {link} up")
            hide = 'mount -t tmpfs own "$4" && ' * host
            command = ["ip", "netns", "exec", f"host{host}", "sh", "-c", hide + 'exec "$@"', "sh"]
            command += [sys.executable, "-c", RANK, tmp_path]
            given = os.environ | settings | {"RANK": str(host), "OMP_NUM_THREADS": "1"}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=given)))
            stack.callback(ranks[-1].kill)
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    assert "optimizer-1.safetensors" in names_in(tmp_path / "full" / "step-2" / "resume")
    loaded = type(models.llama()).from_pretrained(tmp_path / "full" / "latest")
    assert_same(loaded, torch.load(tmp_path / "whole.pt"))
