"""Mistakes that would leave engines on old weights without a word."""

import json
import shutil
from pathlib import Path

import pytest

import models
import outside
import weightsync
from reference import assert_same
from stores import await_error, await_step, nudge, tensors


def test_a_trainer_cannot_wait_for_engines_that_only_follow(receive, publish_to, tmp_path):
    update = publish_to(tensors(), store=tmp_path / "alone").publish(1)
    with pytest.raises(weightsync.Error, match="cannot tell when those that follow"):
        update.wait("serving")
    assert update.wait().stored == "anchor"
    receiver = receive(tensors(1))
    publish_to(tensors(), receiver, store=tmp_path / "both").publish(1).wait("serving")
    assert receiver.version == 1


@pytest.mark.parametrize("url", ["{}", "local://{}"])
def test_a_store_that_was_deleted_is_reported_and_gets_an_anchor(
    url, receive, publish_to, tmp_path
):
    trainer, late, url = tensors(), tensors(2), url.format(tmp_path / "store")
    early, publisher = receive(tensors(1), follow=url), publish_to(trainer, store=url)
    assert f"following {url}, which has no version yet" in outside.run("status", early.url).stdout
    publisher.publish(1).wait()
    await_step(early, 1)
    shutil.rmtree(tmp_path / "store")
    await_error(early, "no longer holds any version")
    for step, kind in ((2, "anchor"), (3, "delta")):
        nudge(trainer, step)
        assert publisher.publish(step).wait().stored == kind
    await_step(early, 3)
    await_step(receive(late, follow=url), 3)
    assert_same(late, trainer)


def test_checkpoints_and_a_model_are_not_taken_for_a_store(tmp_path):
    model = models.llama()
    model.save_pretrained(tmp_path / "model")
    saving = weightsync.Checkpoints(tmp_path / "run", upload=tmp_path / "uploads")
    with weightsync.Publisher(model, checkpoints=saving) as publisher:
        publisher.save(1)
    before = sorted(tmp_path.rglob("*"))
    places = [tmp_path / name for name in ("model", "run", "run/latest", "uploads")]
    for place in (*places, f"local://{tmp_path}/uploads"):
        with pytest.raises(weightsync.Error, match="holds a model or checkpoints"):
            weightsync.Receiver(model, follow=place)
        with pytest.raises(weightsync.Error, match="holds a model or checkpoints"):
            weightsync.Publisher(model, store=place)
    relay = outside.run("relay", "127.0.0.1:1", "--follow", f"local://{tmp_path}/uploads")
    assert "holds a model or checkpoints" in relay.stderr
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("url", [Path("s3://bucket/run"), "s3//bucket/run"])
def test_a_broken_url_is_not_taken_for_a_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tensors(rows=1)
    for use in (
        lambda: weightsync.Receiver(model, follow=url),
        lambda: weightsync.Publisher(model, store=url),
        lambda: weightsync.Publisher(model, checkpoints=url),
        lambda: weightsync.Publisher(model, checkpoints=weightsync.Checkpoints("c", upload=url)),
        lambda: weightsync.resume(url, model),
    ):
        with pytest.raises(weightsync.Error, match="a URL begins like s3://"):
            use()
    assert "a URL begins like" in outside.run("relay", "127.0.0.1:1", "--follow", url).stderr
    assert not list(tmp_path.glob("s3*"))


@pytest.mark.parametrize("url", ["{}", "local://{}"])
def test_a_command_for_checkpoints_names_the_stores_anchor(url, publish_to, tmp_path):
    trainer, url = tensors(), url.format(tmp_path)
    publisher = publish_to(trainer, store=url)
    for step in (5, 6):
        nudge(trainer, step)
        publisher.publish(step).wait()
    (shown,) = json.loads(outside.run("status", "--json", url).stdout)
    assert (shown["version"], shown["anchor_version"], shown["versions"]) == (6, 5, 2)
    for command in ("verify", "checkpoints"):
        assert f"is a store. Name one of its anchors, such as {shown['anchor']}" in (
            outside.run(command, url).stderr
        )
    assert "intact, step 5" in outside.run("verify", shown["anchor"]).stdout
