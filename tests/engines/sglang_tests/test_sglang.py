"""Publishes to a real SGLang server that has no plugin."""

import json

import pytest

import outside
import weightsync
from servers import ADMIN_KEY, serving_sglang


@pytest.fixture(scope="module")
def sglang(versions):
    with serving_sglang(versions.start, "--tp-size=2") as server:
        yield server


def publishing(model, sglang, **options):
    return weightsync.Publisher(model, engines=sglang.url, token=ADMIN_KEY, **options)


def names(sglang):
    return [each["id"] for each in sglang.ask("/v1/models")["data"]]


@pytest.mark.parametrize("kind", ["full", "lora"])
@pytest.mark.parametrize("transport", ["shm", "folder"])
def test_each_version_is_computed_as_transformers_does_under_one_name(
    kind, transport, sglang, versions, tmp_path
):
    model, seen = versions.trainer(kind), set()
    seen.update(names(sglang) if transport == "shm" else ())
    chosen = "folder" if transport == "folder" else "auto"
    with publishing(model, sglang, checkpoints=tmp_path, transport=chosen) as publisher:
        for step, letter in enumerate("aba", 1):
            versions.become(model, letter)
            assert publisher.publish(step).wait().engines[0].transport == transport
            versions.assert_computes(sglang, model)
            assert sglang.version() == str(step)
            seen.update(names(sglang))
    assert len(seen) == 1


def test_the_commands_say_what_they_can_and_cannot_check(sglang, versions):
    token, folder = f"--token={ADMIN_KEY}", versions.folder("full", "b")
    assert outside.run("push", token, folder, sglang.url).returncode == 0
    versions.assert_computes(sglang, versions.trainer("full", "b"))
    status = outside.run("status", "--has-version", sglang.url)
    assert status.returncode == 0
    assert "serving, step 0. It is a stock SGLang" in status.stdout and "digest" in status.stdout
    assert "The configs are equal" in outside.run("verify", token, sglang.url, folder).stderr
    assert "SGLANG_PLUGINS=weightsync" in outside.doctor(sglang.url, token)[1]["plugin"]["fix"]


@pytest.mark.parametrize("transport", ["auto", "folder"])
def test_after_a_load_that_fails_it_is_paused_until_any_trainers_next_version(
    transport, versions, tmp_path
):
    model = versions.save_small(tmp_path)
    with serving_sglang(tmp_path) as sglang:
        (tmp_path / "model.safetensors").unlink()  # so that only SGLang can check a version
        wrong = model.state_dict() | {"model.norm.weight": model.model.norm.weight.data[:5]}
        with (
            publishing(wrong, sglang, transport=transport) as publisher,
            pytest.raises(weightsync.EngineError, match="stays paused"),
        ):
            publisher.publish(1).wait()
        assert sglang.is_paused()
        with publishing(model, sglang, transport=transport) as publisher:
            publisher.publish(2).wait()
        assert (sglang.is_paused(), sglang.version()) == (False, "2")
        versions.assert_computes(sglang, model)


def test_without_an_admin_key_it_is_refused_with_the_flag_that_it_needs(versions):
    with serving_sglang(versions.start, admin_key=None) as sglang:
        with pytest.raises(weightsync.EngineError, match="Start it with --admin-api-key KEY"):
            publishing(versions.base(), sglang)
        status, found = outside.doctor(sglang.url)
        assert status == 1 and "--admin-api-key" in json.dumps(found)


def test_it_takes_two_keys_and_keeps_the_name_of_the_link(versions, tmp_path, monkeypatch):
    model, name = versions.trainer("full"), str(tmp_path / ".serving/weightsync-model")
    with serving_sglang(versions.start, "--api-key=api", f"--served-model-name={name}") as sglang:
        sglang.headers["Authorization"] = "Bearer api"
        options = {"engines": sglang.url, "token": "api"}
        with pytest.raises(weightsync.EngineError, match="only with its --api-key"):
            publishing(model, sglang)
        with pytest.raises(weightsync.EngineError, match="in WEIGHTSYNC_ADMIN_KEY"):
            weightsync.Publisher(model, **options)
        monkeypatch.setenv("WEIGHTSYNC_ADMIN_KEY", ADMIN_KEY)
        with weightsync.Publisher(versions.base(), **options) as publisher:
            assert publisher.publish(0).wait().engines[0].transport == "shm"
        options["transport"] = "folder"
        with pytest.raises(weightsync.EngineError, match="without --served-model-name"):
            weightsync.Publisher(model, **options)
        with weightsync.Publisher(model, checkpoints=tmp_path, **options) as publisher:
            publisher.publish(1).wait()
        versions.assert_computes(sglang, model)
        assert names(sglang) == [name]
        assert sglang.ask(f"/v1/models/{name}")["id"] == name
