"""A real SGLang that releases its memory, as in a colocated job. Its allocator is a stand-in."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import outside
import weightsync
from servers import ADMIN_KEY, serving_sglang


@pytest.fixture(scope="module", params=["plugin", "stock"])
def sglang(request, versions):
    has_plugin = request.param == "plugin"
    with serving_sglang(versions.start, "--enable-memory-saver", plugin=has_plugin) as server:
        server.has_plugin = has_plugin
        yield server


def publish(model, sglang, step, **options):
    options |= {"engines": sglang.url, "token": ADMIN_KEY, "timeout": 10}
    with weightsync.Publisher(model, **options) as publisher:
        publisher.publish(step).wait()


def test_only_the_plugin_restores_weights_that_come_back_without_a_version(sglang, versions):
    publish(versions.base(), sglang, 1)
    before = sglang.says()
    with sglang.released():
        pass
    assert (sglang.says() == before) == sglang.has_plugin


@pytest.mark.parametrize("in_flight", ["finish", "keep", "abort"])
@pytest.mark.parametrize("is_paused", [False, True])
def test_a_version_resumes_no_memory_but_the_weights_of_a_stock_engine(
    in_flight, is_paused, sglang, versions
):
    model = versions.trainer("full", in_flight[is_paused])
    if is_paused:
        sglang.ask("/pause_generation", {"mode": "retract"})
    with sglang.released():
        publish(model, sglang, 2, in_flight=in_flight)
        released = ["cuda_graph", "kv_cache", "weights"][: 2 + sglang.has_plugin]
        assert f"released: {released}" in sglang.why_it_cannot_be_captured()
    assert (sglang.is_paused(), sglang.version()) == (is_paused, "2")
    sglang.ask("/continue_generation", {})
    versions.assert_computes(sglang, model)


@pytest.mark.parametrize(
    ("in_flight", "fate"), [("finish", "length"), ("keep", "length"), ("abort", "abort")]
)
def test_a_request_that_waits_for_the_kv_cache_does_not_hold_a_version_up(
    in_flight, fate, sglang, versions
):
    def held():
        return sglang.log.read_text().count("Holding a request received")

    model, before = versions.trainer("full", in_flight[2]), held()
    with ThreadPoolExecutor() as pool, sglang.released():
        request = pool.submit(sglang.generate, 20)
        outside.until(lambda: held() > before)
        publish(model, sglang, 3, in_flight=in_flight)
    ended, spans = request.result()
    assert ended == fate and set(spans) <= {"3"}
    assert not sglang.is_paused()
    versions.assert_computes(sglang, model)


def test_a_half_generated_request_is_not_carried_over_a_release(sglang, versions):
    publish(versions.base(), sglang, 4)
    with ThreadPoolExecutor() as pool, sglang.slowed(0.1):
        request = pool.submit(sglang.generate, 30)
        outside.until(sglang.running)
        sglang.ask("/pause_generation", {"mode": "retract"})
        with sglang.released("kv_cache"):
            sglang.ask("/continue_generation", {})  # which takes effect once the KV cache is back
            with pytest.raises(weightsync.EngineError, match="cannot finish on the old version"):
                publish(versions.trainer("full"), sglang, 5)
        assert request.result() == ("length", ["4"])


def test_the_plugin_keeps_weights_that_are_the_only_copy_of_a_version(sglang, versions):
    if not sglang.has_plugin:
        pytest.skip("a stock SGLang keeps no copy")
    publish(model := versions.trainer("full", "a"), sglang, 6, transport="tcp")
    sglang.fail(0, "prepare")
    with pytest.raises(weightsync.EngineError, match="a fault in prepare"):
        publish(versions.base(), sglang, 7, transport="tcp")
    with pytest.raises(OSError):
        sglang.ask("/release_memory_occupation", {})
    versions.assert_computes(sglang, model)
