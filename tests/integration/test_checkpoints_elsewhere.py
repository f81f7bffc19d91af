"""Checkpoints on a real S3 server, and of ranks on two hosts that share no folder."""

import contextlib
import os
import subprocess
import sys

import pytest
import s3fs
import torch

import models
import outside
import weightsync
from namespaces import ip
from reference import assert_same
from runs import Run, names_in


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
    elsewhere = weightsync.Checkpoints(tmp_path / "empty", upload="s3://bucket/a rün")
    for source in (tmp_path / "fetched", "s3://bucket/a rün", elsewhere):
        second = Run(models.llama(1), seed=1)
        assert second.resume(source) == 2
        assert second.train(2) == losses
    assert second.resume("s3://bucket/another run") is None


def test_a_bucket_that_does_not_exist_is_refused_and_not_created(s3, tmp_path):
    checkpoints = weightsync.Checkpoints(tmp_path / "run", upload="s3://bukcet/run")
    for call in (
        lambda: weightsync.Publisher({"w": torch.ones(1)}, checkpoints=checkpoints),
        lambda: weightsync.resume(checkpoints, {"w": torch.ones(1)}),
    ):
        with pytest.raises(weightsync.CheckpointError, match="there is no bucket bukcet"):
            call()
    assert s3.ls("") == ["bucket"]


def test_credentials_that_are_limited_to_a_prefix_upload_and_resume(s3, tmp_path, monkeypatch):
    limited = s3fs.S3FileSystem(key="limited", secret=os.environ["AWS_SECRET_ACCESS_KEY"])
    with pytest.raises(PermissionError):
        limited.info("bucket")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "limited")
    checkpoints = weightsync.Checkpoints(tmp_path / "run", upload="s3://bucket/team/run")
    assert weightsync.resume(checkpoints, {"w": torch.ones(1)}) is None
    with weightsync.Publisher({"w": torch.ones(1)}, checkpoints=checkpoints) as publisher:
        publisher.save(1, state={})
    assert weightsync.resume("s3://bucket/team/run", {"w": torch.ones(1)}) == 1
    with pytest.raises(weightsync.CheckpointError, match=r"cannot tell whether.*PermissionError"):
        weightsync.resume("s3://bucket/others", {"w": torch.ones(1)})


KILLED = """if True:
    import os, signal, sys, torch, weightsync
    checkpoints = weightsync.Checkpoints(sys.argv[1], upload="s3://bucket/run", keep_last=1)
    publisher = weightsync.Publisher({"w": torch.ones(1)}, checkpoints=checkpoints)
    os.environ["AWS_ACCESS_KEY_ID"] = "limited"  # so that no upload can end first
    for step in (1, 2):
        publisher.save(step, state={}).wait()
    os.killpg(0, signal.SIGKILL)
"""


def test_the_next_run_finishes_the_uploads_of_one_that_was_killed(s3, tmp_path):
    command = [sys.executable, "-c", KILLED, tmp_path / "run"]
    assert subprocess.run(command, start_new_session=True, timeout=300).returncode == -9
    assert not s3.exists("bucket/run")
    checkpoints = weightsync.Checkpoints(tmp_path / "run", upload="s3://bucket/run")
    weightsync.Publisher({"w": torch.ones(1)}, checkpoints=checkpoints).close()
    for step in (1, 2):
        found = weightsync.resume("s3://bucket/run", {"w": torch.ones(1)}, name=f"step-{step}")
        assert found == step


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
