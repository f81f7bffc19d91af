"""What a version does to the requests of a real SGLang, with and without the plugin."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import outside
import weightsync
from servers import ADMIN_KEY, PROMPT, serving_sglang


@pytest.fixture(scope="module", params=["plugin", "stock"])
def server(request, versions):
    with serving_sglang(versions.start, plugin=request.param == "plugin") as started:
        started.has_plugin = request.param == "plugin"
        yield started


@pytest.fixture(params=["auto", "folder"])
def sglang(request, server):
    if server.has_plugin and request.param == "folder":
        pytest.skip("the folder is for stock engines")
    server.transport = request.param
    return server


def publishing(model, sglang, **options):
    options |= {"token": ADMIN_KEY, "transport": sglang.transport}
    return weightsync.Publisher(model, engines=sglang.url, **options)


@contextlib.contextmanager
def in_flight_at_step_1(sglang, model, tokens, **options):
    with publishing(model, sglang, **options) as publisher, ThreadPoolExecutor() as pool:
        publisher.publish(1).wait()
        with sglang.slowed(0.1):
            request = pool.submit(sglang.generate, tokens)
            outside.until(sglang.running)
            yield publisher, request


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
        with pytest.raises(
            weightsync.EngineError, match=r"'keep' or 'abort'.*(what it did before|serves step 1)"
        ):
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


def test_the_warm_up_is_not_taken_for_a_pause_of_the_users_own(versions):
    model = versions.trainer("full", "a")
    with serving_sglang(versions.start, health="/model_info") as sglang:
        sglang.transport = "auto"
        with sglang.slowed(1), publishing(model, sglang, in_flight="abort") as publisher:
            assert sglang.is_paused()  # which is how it looks during the warm-up
            publisher.publish(1).wait()
        outside.until(lambda: not sglang.is_paused())
        versions.assert_computes(sglang, model)


def test_after_a_failed_health_check_only_a_real_pause_outlasts_the_version(versions):
    server = serving_sglang(versions.start, SGLANG_HEALTH_CHECK_TIMEOUT="2")
    with ThreadPoolExecutor() as pool, server as sglang:
        for sglang.transport, is_paused in itertools.product(("auto", "folder"), (False, True)):
            sglang.ask("/pause_generation", {"mode": "retract"})
            with pytest.raises(OSError, match="503"):
                sglang.ask("/health_generate")
            if not is_paused:
                sglang.ask("/continue_generation", {})
            with pytest.raises(OSError, match="503"):
                sglang.ask("/ping")
            model = versions.trainer("full", "ab"[is_paused])
            with publishing(model, sglang) as publisher:
                publisher.publish(1).wait()
            request = pool.submit(sglang.generate, 1)
            assert bool(wait([request], 3 if is_paused else 60).not_done) == is_paused
            sglang.ask("/continue_generation", {})
            versions.assert_computes(sglang, model)


def assert_replies_are_whole_under_load(sglang, versions, steps):
    def generate():
        sampling = {"max_new_tokens": 4, "temperature": 0}
        reply = sglang.ask("/generate", {"text": PROMPT, "sampling_params": sampling})
        (span,) = reply["meta_info"]["weight_versions"]
        return int(span["version"]) % 2, tuple(reply["output_ids"])

    def keep_generating():
        while not done.is_set():
            replies.append(generate())

    model, done, replies, expected = versions.trainer("full"), threading.Event(), [], set()
    with publishing(model, sglang) as publisher, ThreadPoolExecutor() as pool:
        try:
            for step in range(steps):
                versions.become(model, "ab"[step % 2])
                publisher.publish(step).wait()
                expected |= {generate()} if step < 2 else set()
                if step == 1:
                    clients = [pool.submit(keep_generating) for _ in range(3)]
        finally:
            done.set()
        assert not any(each.result() for each in clients)
    assert set(replies) == expected and len({tokens for _, tokens in expected}) == 2


def test_under_load_each_reply_comes_from_the_one_version_that_it_names(sglang, versions):
    assert_replies_are_whole_under_load(sglang, versions, 30)


@pytest.mark.parametrize("flag", ["--dp-size=2", "--pp-size=2"])
def test_replies_under_load_come_from_one_version_with_replicas_or_a_pipeline(flag, versions):
    with serving_sglang(versions.start, flag) as sglang:
        sglang.transport = "auto"
        assert_replies_are_whole_under_load(sglang, versions, 12)


def test_a_users_abort_during_the_drain_ends_the_drain(sglang, versions):
    if not sglang.has_plugin:
        pytest.skip("a stock SGLang does not show whose pause it is")
    model = versions.base()
    with in_flight_at_step_1(sglang, model, 200) as (publisher, long), ThreadPoolExecutor() as pool:
        versions.become(model, "b")
        update = pool.submit(lambda: publisher.publish(2).wait())
        outside.until(
            lambda: wait([pool.submit(sglang.generate, 1)], 2).not_done
        )  # it is held back
        sglang.ask("/pause_generation", {"mode": "abort"})
        update.result()
        assert long.result() == ("abort", ["1"])
        sglang.ask("/continue_generation", {})
    versions.assert_computes(sglang, model)
