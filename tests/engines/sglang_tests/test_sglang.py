"""Publishes to a real SGLang server."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import outside
import weightsync
from servers import ADMIN_KEY, serving_sglang


@pytest.fixture(scope="module")
def sglang(versions):
    with serving_sglang(versions.start) as server:
        yield server


def publishing(model, sglang, **options):
    return weightsync.Publisher(model, engines=sglang.url, token=ADMIN_KEY, **options)


def names(sglang):
    return [each["id"] for each in sglang.ask("/v1/models")["data"]]


@contextlib.contextmanager
def in_flight_at_step_1(sglang, model, tokens, **options):
    with publishing(model, sglang, **options) as publisher, ThreadPoolExecutor() as pool:
        publisher.publish(1).wait()
        with sglang.slowed(0.1):
            request = pool.submit(sglang.generate, tokens)
            outside.until(sglang.running)
            yield publisher, request


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_each_version_is_computed_as_transformers_does_under_one_name(
    kind, sglang, versions, tmp_path
):
    model, seen = versions.trainer(kind), set()
    with publishing(model, sglang, checkpoints=tmp_path) as publisher:
        for step, letter in enumerate("aba", 1):
            versions.become(model, letter)
            assert publisher.publish(step).wait().engines[0].transport == "folder"
            versions.assert_computes(sglang, model)
            assert sglang.version() == str(step)
            seen.update(names(sglang))
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("in_flight", "fate"),
    [("finish", ("length", ["1"])), ("keep", ("length", ["1", "2"])), ("abort", ("abort", ["1"]))],
)
def test_a_request_in_flight_meets_the_chosen_fate(in_flight, fate, sglang, versions):
    with in_flight_at_step_1(sglang, versions.base(), 60, in_flight=in_flight) as (publisher, long):
        publisher.publish(2).wait()
        assert not sglang.is_paused()
        assert (long.result(), sglang.generate(2)) == (fate, ("length", ["2"]))


def test_a_request_that_outlasts_the_timeout_ends_on_the_old_version(sglang, versions):
    model = versions.trainer("full", "a")
    with in_flight_at_step_1(sglang, model, 130, timeout=5, drain_timeout=1) as (publisher, long):
        versions.become(model, "b")
        with pytest.raises(weightsync.EngineError, match=r"'keep' or 'abort'.*what it did before"):
            publisher.publish(2).wait()
        assert not sglang.is_paused()
        assert long.result() == sglang.generate(2) == ("length", ["1"])
        versions.assert_computes(sglang, versions.trainer("full", "a"))
        publisher.publish(3).wait()
        versions.assert_computes(sglang, model)


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_requests_that_the_user_has_frozen_are_not_carried_into_a_version(mode, sglang, versions):
    with in_flight_at_step_1(sglang, versions.base(), 30, timeout=6) as (publisher, long):
        sglang.ask("/pause_generation", {"mode": mode})
        try:
            with pytest.raises(weightsync.EngineError, match="paused with requests in flight"):
                publisher.publish(2).wait()
            assert sglang.is_paused()
        finally:
            sglang.ask("/continue_generation", {})
        assert long.result() == ("length", ["1"])


@pytest.mark.parametrize("in_flight", ["finish", "keep"])
def test_a_pause_of_the_users_own_outlasts_the_version(in_flight, sglang, versions):
    model = versions.trainer("full", in_flight[0])
    sglang.ask("/pause_generation", {"mode": "retract"})
    with publishing(model, sglang, in_flight=in_flight) as publisher:
        publisher.publish(4).wait()
    assert sglang.is_paused()
    sglang.ask("/continue_generation", {})
    versions.assert_computes(sglang, model)


def test_after_a_load_that_fails_it_is_paused_until_any_trainers_next_version(versions, tmp_path):
    model = versions.save_small(tmp_path)
    with serving_sglang(tmp_path) as sglang:
        (tmp_path / "model.safetensors").unlink()  # so that only SGLang can check a version
        wrong = model.state_dict() | {"model.norm.weight": model.model.norm.weight.data[:5]}
        with (
            publishing(wrong, sglang) as publisher,
            pytest.raises(weightsync.EngineError, match="stays paused"),
        ):
            publisher.publish(1).wait()
        assert sglang.is_paused()
        with publishing(model, sglang) as publisher:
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
        with pytest.raises(weightsync.EngineError, match="without --served-model-name"):
            weightsync.Publisher(model, **options)
        with weightsync.Publisher(model, checkpoints=tmp_path, **options) as publisher:
            publisher.publish(1).wait()
        versions.assert_computes(sglang, model)
        assert names(sglang) == [name]
        assert sglang.ask(f"/v1/models/{name}")["id"] == name
