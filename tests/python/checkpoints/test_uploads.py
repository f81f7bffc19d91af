"""Uploads to fsspec's file systems, the Hub and MLflow. tests/integration has a real S3 server."""

import base64
import http.server
import json
import random
import shutil
import threading
import types
import urllib.parse

import fsspec
import mlflow
import pytest
import torch
from mlflow.protos import databricks_pb2
from mlflow.store.entities import PagedList
from mlflow.utils import _unity_catalog_oss_utils

import models
import outside
import weightsync
from runs import flip_a_bit, names_in
from weightsync import Checkpoints
from weightsync._checkpoints.upload import uploader, uploads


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


@pytest.mark.parametrize("goes_on", [False, True])
def test_the_next_run_finishes_the_uploads_that_a_crash_cut_off(link, tmp_path, goes_on):
    (link / "hangs").touch()
    with publisher_for(tmp_path) as publisher:
        for step in (1, 2):
            publisher.save(step, state={}).wait()
        outside.until((link / "has hung").exists)
        shutil.copytree(tmp_path / "run", tmp_path / "crashed", symlinks=True)
        (link / "hangs").unlink()
    (tmp_path / "far" / "step-1" / "weightsync.json").unlink()
    shutil.rmtree(tmp_path / "far" / "step-2")
    assert (
        outside.run("checkpoints", tmp_path / "crashed", "--prune", "--keep-last=1").stdout.count(
            "step-"
        )
        == 2
    )
    with publisher_for(tmp_path, "crashed") as publisher:
        if goes_on:
            weightsync.resume(tmp_path / "crashed", models.llama())
            publisher.publish(2)
            outside.until((tmp_path / "far" / "step-2" / "weightsync.json").exists)
            publisher.save(3, state={})
    found = outside.run("checkpoints", tmp_path / "far", "--verify").stdout
    assert found.count("intact") == 2 + goes_on
    left = ["step-3"] if goes_on else ["step-1", "step-2"]
    assert names_in(tmp_path / "crashed") == ["latest", *left]


def train(checkpoints, steps, loss):
    """The weights are the step and the loss."""
    model = {"w": torch.zeros(2)}
    with weightsync.Publisher(model, checkpoints=checkpoints) as publisher:
        for step in steps:
            model["w"].copy_(torch.tensor([step, loss]))
            publisher.publish(step, state={"at": step}, metrics={"loss": loss})


def resumed(source, **options):
    model = {"w": torch.zeros(2)}
    step = weightsync.resume(source, model, **options)
    return step, model["w"].tolist()


@pytest.mark.filterwarnings("ignore:weightsync. passing over")
def test_a_run_moves_between_machines_through_its_upload(link, tmp_path):
    url = f"flaky://{tmp_path}/far"
    policy = {"every": 1, "state_every": 10, "keep_best": 1, "metric": "loss"}
    first, second, third = (Checkpoints(tmp_path / name, upload=url, **policy) for name in "abc")
    assert resumed(first)[0] is None
    train(first, [500, 501], loss=1)
    saved = weightsync.peek(second)
    assert (saved.step, saved.path, saved.state) == (500, f"{url}/step-500", {"at": 500})
    assert not (tmp_path / "b").exists()
    assert (resumed(second), names_in(tmp_path / "b")) == ((500, [500, 1]), [])
    train(second, [501], loss=2)
    assert resumed(first) == (501, [501, 2])  # whose own folder is behind
    assert resumed(f"{url}/step-501", weights_only=True) == (501, [501, 1])  # the best has stayed
    assert resumed(url, name="step-500") == (500, [500, 1])
    train(third, [502], loss=3)
    flip_a_bit(tmp_path / "far" / "step-502" / "model.safetensors")
    assert resumed(url) == (502, [502, 3])  # a resume does not read the export
    flip_a_bit(next((tmp_path / "far" / "step-502" / "resume").glob("*.safetensors")))
    assert resumed(third) == (502, [502, 3])
    assert resumed(f"{url}/latest") == (500, [500, 1])  # from which step 502 has gone on


def test_an_upload_that_cannot_be_resumed_is_an_error_and_never_a_fresh_start(link, tmp_path):
    url = f"flaky://{tmp_path}/far"
    used, empty = (Checkpoints(tmp_path / name, upload=url, every=1) for name in "ab")
    train(used, [1], loss=1)
    (link / "unreachable").touch()
    with pytest.raises(weightsync.CheckpointError, match=r"cannot tell whether .*the link is down"):
        resumed(empty)
    with pytest.warns(RuntimeWarning, match="cannot be read: .*the link is down"):
        assert resumed(used)[0] == 1
    (link / "unreachable").unlink()
    (tmp_path / "far" / "step-1" / "resume" / "rank-0.json").unlink()
    with pytest.raises(weightsync.CheckpointError, match="step-1 is damaged: resume/rank-0"):
        resumed(empty)
    (tmp_path / "far" / "step-1" / "weightsync.json").unlink()
    with pytest.raises(weightsync.CheckpointError, match="If an upload was cut off"):
        resumed(empty)


class StandInForTheHub(http.server.BaseHTTPRequestHandler):
    """Written from huggingface_hub's source. It has no large-file storage."""

    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def entry(self, path):
        size = len(self.server.files.get(path, b""))
        kind = "file" if path in self.server.files else "directory"
        return {"type": kind, "path": path, "size": size, "oid": "0" * 40}

    def do_GET(self):
        path, files = urllib.parse.unquote(self.path.partition("?")[0]), self.server.files
        if path == "/api/whoami-v2":
            return self.answer({}, 200 if "valid" in self.headers["Authorization"] else 401)
        if not files or "valid" not in self.headers["Authorization"]:
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        if "/resolve/main/" in path:
            return self.answer(files[path.partition("/resolve/main/")[2]])
        if "/tree/main" not in path:
            return self.answer({"id": "me/model"})
        folder = f"{path.partition('/tree/main')[2]}/".lstrip("/")
        within = {
            name[len(folder) :].partition("/")[0] for name in files if name.startswith(folder)
        }
        self.answer([self.entry(folder + name) for name in within])

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"http://127.0.0.1:{self.server.server_port}/me/model"
        answer = {"url": url, "commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40}
        if "/paths-info/" in self.path:
            answer = list(map(self.entry, urllib.parse.parse_qs(body.decode())["paths"]))
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            answer["files"] = [mode | {"path": each["path"]} for each in json.loads(body)["files"]]
        else:
            self.server.calls.append((self.path, lines := list(map(json.loads, body.splitlines()))))
            for file in (each["value"] for each in lines[1:]):
                self.server.files[file["path"]] = base64.b64decode(file["content"])
        self.answer(answer)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandInForTheHub) as hub:
        hub.calls, hub.files = [], {}
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_TOKEN", "valid")
        monkeypatch.setattr(uploads, "PAUSES", ())
        yield hub
        hub.shutdown()


def test_the_hub_gets_one_commit_in_a_private_repository(hub, tmp_path):
    with publisher_for(tmp_path, upload="hf://me/model/runs") as publisher:
        saved = publisher.save(1, state={}).wait().checkpoint
    (_, [created]), (path, _) = hub.calls
    assert created.get("private") or created["visibility"] == "private"
    assert path == "/api/models/me/model/commit/main"
    files = filter(lambda each: each.is_file(), saved.rglob("*"))
    assert hub.files == {f"runs/step-1/{f.relative_to(saved)}": f.read_bytes() for f in files}


def test_the_commit_message_and_a_public_repository_can_be_chosen(hub, tmp_path):
    options = {"commit_message": "RL {step}: reward {reward:.2f}, {loss:.1f}", "public": True}
    with publisher_for(tmp_path, upload="hf://me/model", **options) as publisher:
        publisher.save(4, metrics={"reward": 0.5})
    (_, [created]), (_, [header, *_]) = hub.calls
    assert not created.get("private") and created.get("visibility") != "private"
    assert header["value"]["summary"] == "RL 4: reward 0.50, nan"
    with pytest.raises(
        weightsync.Error, match=r"commit message 'at \{stp\}' has the unknown field"
    ):
        Checkpoints(tmp_path, commit_message="at {stp}")


def test_mlflow_gets_only_the_last_checkpoint_of_a_run_that_has_ended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/mlflow.db")
    options = {"upload": f"file://{tmp_path}/far", "mlflow": "m", "register": "final"}
    with pytest.raises(ZeroDivisionError), publisher_for(tmp_path, **options) as publisher:
        publisher.save(1)
        raise ZeroDivisionError
    with publisher_for(tmp_path, **options) as publisher:
        publisher.save(2)
        publisher.save(3)
    [version] = mlflow.MlflowClient(uri, uri).search_model_versions()
    assert version.source == f"file://{tmp_path}/far/step-3"
    assert sorted(each.name for each in (tmp_path / "far").iterdir()) == [
        "step-1",
        "step-2",
        "step-3",
    ]


def test_a_run_resumes_from_the_hub_and_never_starts_over_for_a_bad_token(
    hub, tmp_path, monkeypatch
):
    used, empty = (Checkpoints(tmp_path / name, upload="hf://me/model", every=1) for name in "ab")
    assert resumed(used)[0] is None
    train(used, [7], loss=1)
    assert resumed(empty) == (7, [7, 1])
    monkeypatch.setenv("HF_TOKEN", "expired")
    with pytest.raises(weightsync.CheckpointError, match="cannot tell whether hf://me/model"):
        resumed(empty)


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


def test_mlflow_gets_the_files_of_an_upload_that_it_cannot_read(link, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    with publisher_for(tmp_path, mlflow="it's mine") as publisher:
        publisher.save(1)
    [version] = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db").search_model_versions()
    fetched = mlflow.artifacts.download_artifacts(version.source, dst_path=tmp_path / "fetched")
    assert outside.run("verify", fetched, tmp_path / "far" / "step-1").returncode == 0


def test_a_registry_with_the_limits_of_unity_catalog_gets_each_version_once(tmp_path, monkeypatch):
    """Its client's own filter parser, before a stand-in that has no tags and pages of one."""
    versions = []

    class Client:
        def log_metric(self, *arguments, step):
            pass

        def create_registered_model(self, name):
            raise mlflow.MlflowException("it exists", databricks_pb2.ALREADY_EXISTS)

        def search_model_versions(self, query, page_token=None):
            assert _unity_catalog_oss_utils.parse_model_name(query) == "a.b.c"
            at = page_token or 0
            return PagedList(versions[at : at + 1], at + 1 if at + 1 < len(versions) else None)

        def create_model_version(self, name, source, run, tags, description):
            versions.append(types.SimpleNamespace(source=source, description=description))

    monkeypatch.setattr(mlflow, "MlflowClient", Client)
    train(Checkpoints(tmp_path, every=1), [1, 2], loss=1)
    for step in (1, 2, 2):
        copies = [f"hf://me/model/step-{step}", f"s3://bucket/step-{step}"]
        job = {"uris": (), "model": "a.b.c", "run": "run", "copies": copies}
        uploader.to_mlflow(job | {"checkpoint": tmp_path / f"step-{step}"})
    assert [each.source for each in versions] == ["s3://bucket/step-1", "s3://bucket/step-2"]
