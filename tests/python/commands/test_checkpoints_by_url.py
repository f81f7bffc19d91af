"""The commands on a URL. fsspec's local:// goes through the same program as a bucket's URL does."""

import json
import os
import pty
import subprocess

import pytest

import models
import outside
import weightsync
from reference import assert_same
from runs import flip_a_bit


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The URL of two checkpoints, and the model of the second. No download may be left behind."""
    model, temporary = models.llama(), tmp_path / "temporary"
    with weightsync.Publisher(model, checkpoints=tmp_path / "run") as publisher:
        for step in (1, 2):
            models.perturb(model)
            publisher.save(step, state={"at": step})
    (tmp_path / "run" / "latest").unlink()
    (tmp_path / "run" / "notes.txt").write_text("not a checkpoint")
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    yield f"local://{tmp_path}/run", model
    assert not list(temporary.glob("weightsync-*"))


def test_checkpoints_lists_verifies_and_copies(run, tmp_path):
    url, model = run
    flip_a_bit(tmp_path / "run/step-1/model.safetensors")
    done = outside.run("checkpoints", url, "--verify", "--json")
    found = [(each["path"], each["damage"]) for each in json.loads(done.stdout)]
    damage = "model.safetensors has changed since it was saved"
    assert (done.returncode, found) == (1, [(f"{url}/step-1", damage), (f"{url}/step-2", None)])
    assert outside.run("checkpoints", url, "--copy-to", tmp_path / "here").returncode == 0
    assert_same(type(model).from_pretrained(tmp_path / "here" / "latest"), model)
    assert "needs a folder" in outside.run("checkpoints", url, "--prune", "--keep-last=1").stderr


def test_push_and_verify_take_the_newest_checkpoint_or_a_plain_folder(run, receive, tmp_path):
    (url, model), engine = run, models.llama(1)
    receiver = receive(engine)
    assert "serves step 2" in outside.run("push", f"{url}/latest", receiver.url).stdout
    assert_same(engine, model)
    done = outside.run("verify", f"{url}/step-1", receiver.url)
    assert f"{url}/step-1: intact, step 1" in done.stdout and "not equal" in done.stdout
    models.llama(2).save_pretrained(tmp_path / "plain", max_shard_size="20KB")
    assert outside.run("push", f"local://{tmp_path}/plain", receiver.url).returncode == 0
    assert_same(engine, models.llama(2))
    flip_a_bit(tmp_path / "run/step-2/model.safetensors")
    assert f"{url}/step-2 is damaged" in outside.run("push", url, receiver.url).stderr
    assert "holds no checkpoint" in outside.run("verify", f"{url}/step-9").stderr


def test_a_long_download_shows_its_progress_on_a_terminal(run):
    ours, theirs = pty.openpty()
    slow = "import time, fsspec.implementations.local as it; read = it.LocalFileSystem.cat_file; "
    slow += "it.LocalFileSystem.cat_file = lambda *a, **k: time.sleep(0.6) or read(*a, **k)"
    folder = os.environ["TMPDIR"]
    with open(f"{folder}/sitecustomize.py", "w") as file:
        file.write(slow)
    command = [outside.COMMAND, "verify", run[0]]
    subprocess.run(command, stderr=theirs, env=os.environ | {"PYTHONPATH": folder}, check=True)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"Downloading local://" in terminal.read(1 << 16)
