"""Uploads to fsspec's file systems, the Hub and MLflow. tests/integration has a real S3 server."""

import base64
import http.server
import json
import random
import threading

import fsspec
import mlflow
import pytest
import torch

import models
import outside
import weightsync
from runs import names_in
from weightsync import Checkpoints
from weightsync._checkpoints import uploads


@pytest.fixture
def link(monkeypatch, tmp_path):
    """The folder that steers flaky://."""
    fsspec.register_implementation("flaky", "flaky_link.Flaky", clobber=True)
    monkeypatch.setitem(fsspec.config.conf, "flaky", {"steering": str(tmp_path)})
    monkeypatch.setattr(uploads, "PAUSES", (0, 0))
    return tmp_path


def publisher_for(tmp_path, folder="run", **options):
    options = {"upload": f"flaky://{tmp_path}/far", "keep_last": 1} | options
    return weightsync.Publisher(
        models.llama(len(folder)), checkpoints=Checkpoints(tmp_path / folder, **options)
    )


def test_it_tries_again_and_sends_the_completion_mark_last(link, tmp_path):
    (link / "failures").write_text("xx")
    before = random.getstate()
    with publisher_for(tmp_path) as publisher:
        publisher.save(1, state={})
    sent = (link / "sent").read_text().split()
    assert sent.index("weightsync.json") == len(sent) - 1
    assert ((link / "failures").read_text(), random.getstate()) == ("", before)
    assert weightsync.resume(tmp_path / "far", models.llama()) == 1


def test_a_slow_upload_holds_up_no_save_and_its_checkpoint_is_not_pruned(link, tmp_path):
    (link / "hangs").touch()
    with publisher_for(tmp_path) as publisher:
        for step in (1, 2, 3):
            publisher.save(step).wait()
        assert len(list(tmp_path.glob("run/step-*"))) == 3
        (link / "hangs").unlink()
    assert names_in(tmp_path / "run") == ["latest", "step-3"]
    assert outside.run("checkpoints", tmp_path / "far", "--verify").stdout.count("intact") == 3


def test_a_checkpoint_that_gains_state_on_its_way_arrives_whole(link, tmp_path):
    (link / "hangs").touch()
    with publisher_for(tmp_path) as publisher:
        publisher.save(1)
        outside.until((link / "has hung").exists)
        publisher.save(1, state={}).wait()
        (link / "hangs").unlink()
    assert weightsync.peek(tmp_path / "far").step == 1


def test_a_failed_upload_cancels_no_final_save(link, tmp_path):
    (link / "failures").write_text("xxx")
    publisher = publisher_for(tmp_path, final=True)
    publisher.save(1)
    publisher.publish(2)
    outside.until(lambda: publisher._saving.uploads._failure)
    with pytest.raises(weightsync.CheckpointError, match="cannot upload"):
        publisher.close()
    assert outside.run("checkpoints", tmp_path / "far", "--verify").stdout.count("intact") == 2


def test_a_failed_upload_is_raised_and_made_up_for_behind_the_next(link, tmp_path):
    (link / "failures").write_text("xxx")
    with publisher_for(tmp_path) as publisher:
        publisher.save(1).wait()
        with pytest.raises(weightsync.CheckpointError, match=r"cannot upload .*the link broke"):
            outside.until(lambda: not publisher.publish(1))
        assert not (tmp_path / "far" / "step-1" / "weightsync.json").exists()
        publisher.save(2)
    assert outside.run("checkpoints", tmp_path / "far", "--verify").stdout.count("intact") == 2
    with (
        pytest.raises(weightsync.CheckpointError, match="another run's checkpoint"),
        publisher_for(tmp_path, "other") as publisher,
    ):
        publisher.save(1)


class StandInForTheHub(http.server.BaseHTTPRequestHandler):
    """Written from huggingface_hub's source. It has no large-file storage."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"http://127.0.0.1:{self.server.server_port}/me/model"
        answer = {"url": url, "commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40}
        if "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            answer["files"] = [mode | {"path": each["path"]} for each in json.loads(body)["files"]]
        else:
            self.server.calls.append((self.path, list(map(json.loads, body.splitlines()))))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def test_the_hub_gets_one_commit_in_a_private_repository(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), StandInForTheHub) as hub:
        hub.calls = []
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_TOKEN", "unused")
        monkeypatch.setattr(uploads, "PAUSES", ())
        with publisher_for(tmp_path, upload="hf://me/model/runs") as publisher:
            saved = publisher.save(1, state={}).wait().checkpoint
        hub.shutdown()
    (_, [created]), (path, lines) = hub.calls
    assert created.get("private") or created["visibility"] == "private"
    assert path == "/api/models/me/model/commit/main"
    sent = {each["value"]["path"]: base64.b64decode(each["value"]["content"]) for each in lines[1:]}
    files = filter(lambda each: each.is_file(), saved.rglob("*"))
    assert sent == {f"runs/step-1/{each.relative_to(saved)}": each.read_bytes() for each in files}


def test_mlflow_gets_a_model_version_for_each_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setattr(uploads, "PAUSES", ())
    with (
        mlflow.start_run() as run,
        publisher_for(tmp_path, upload=(), mlflow="my model") as publisher,
    ):
        publisher.save(1)
        publisher.save(1, metrics={"reward": torch.tensor(0.5)})
    with publisher_for(tmp_path, upload=f"file://{tmp_path}/far", mlflow="my model") as publisher:
        publisher.save(2)
    client = mlflow.MlflowClient()
    first, second = sorted(client.search_model_versions(), key=lambda each: each.version)
    assert (first.run_id, first.tags["step"]) == (run.info.run_id, "1")
    assert client.get_run(first.run_id).data.metrics == {"reward": 0.5}
    assert second.source == f"file://{tmp_path}/far/step-2"
    fetched = mlflow.artifacts.download_artifacts(first.source, dst_path=tmp_path / "fetched")
    assert outside.run("verify", fetched, tmp_path / "run" / "latest").returncode == 0
