"""Several publishers, each of which serves its own adapter from one real vLLM."""

import json
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import models
import outside
import weightsync
from servers import PLUGIN, serving


@pytest.fixture(scope="module")
def vllm(versions, tmp_path_factory):
    """Its adapters "a" and "b" are those that vLLM loads by itself."""
    folder, model = tmp_path_factory.mktemp("adapters"), versions.trainer("lora")
    flags = ["--enable-lora", "--max-lora-rank=8", "--max-loras=3", "--tensor-parallel-size=2"]
    flags.append("--lora-modules")
    for letter in "ab":
        versions.become(model, letter).save_pretrained(folder / letter)
        flags.append(f"{letter}={folder / letter}")
    with serving(versions.start, *PLUGIN, *flags, VLLM_PLUGINS="weightsync,plain_cpu") as server:
        server.own = {letter: says(server, letter) for letter in "ab"}
        assert server.own["a"] != server.own["b"]
        yield server


def says(vllm, name, **options):
    """Its tokens. The log-probabilities depend a little on the batch and on the prefix cache."""
    return vllm.says(model=name, **options)[0]


def cached_tokens(vllm, name):
    return vllm.complete(model=name)["usage"]["prompt_tokens_details"]["cached_tokens"]


def publisher_of(model, vllm, name, **options):
    return weightsync.Publisher(model, engines=vllm.url, merge=False, serve_as=name, **options)


def test_an_update_changes_only_its_own_adapter_and_prefix_cache(vllm, versions):
    first, second = versions.trainer("lora", "a"), versions.trainer("lora", "b")
    with publisher_of(first, vllm, "one") as one, publisher_of(second, vllm, "two") as two:
        for step, letter in enumerate("aba"):
            versions.become(first, letter)
            if step == 0:
                two.publish(step).wait()
                assert says(vllm, "two") == vllm.own["b"]
            assert one.publish(step).wait().bytes_sent < 1e6
            assert cached_tokens(vllm, "one") == 0 < cached_tokens(vllm, "two")
            assert [says(vllm, name) for name in ("one", "two")] == [
                vllm.own[letter],
                vllm.own["b"],
            ]
        two.publish(9).wait()  # the other publisher has not fenced it


@pytest.mark.parametrize("in_flight", ["finish", "abort"])
def test_an_update_waits_for_no_request_and_ends_none_of_anothers(in_flight, vllm, versions):
    long = {"prompt": "Once", "max_tokens": 60, "ignore_eos": True}
    expected = {name: says(vllm, name, **long) for name in "ab"}
    model = versions.trainer("lora", "a")
    with publisher_of(model, vllm, "own", in_flight=in_flight) as own, ThreadPoolExecutor() as pool:
        own.publish(1).wait()
        with vllm.slowed(0.15):
            mine, other = (pool.submit(vllm.complete, model=name, **long) for name in ("own", "b"))
            outside.until(lambda: vllm.metric("num_requests_running") == 2)
            versions.become(model, "b")
            own.publish(2).wait()
            assert not other.done()
            assert says(vllm, "own", prompt="Once", max_tokens=2) == expected["b"][:2]
            assert other.result()["choices"][0]["logprobs"]["tokens"] == expected["b"]
            (choice,) = mine.result()["choices"]
    if in_flight == "abort":
        assert choice["finish_reason"] == "abort"
    else:
        assert choice["logprobs"]["tokens"] == expected["a"]


def test_a_version_that_no_request_uses_is_freed(vllm, versions):
    def in_memory():
        files = [f for worker in vllm.parameters() for f in Path(f"/proc/{worker}/fd").iterdir()]
        return sum("weightsync-adapter" in str(each.resolve()) for each in files)

    with publisher_of(versions.trainer("lora"), vllm, "freed") as publisher:
        before = in_memory()
        for step in range(8):
            publisher.publish(step).wait()
        assert 1 <= in_memory() - before <= 2


def test_a_second_publisher_takes_over_only_its_own_name(vllm, versions):
    model = versions.trainer("lora")
    with publisher_of(model, vllm, "held") as older, publisher_of(model, vllm, "held") as newer:
        newer.publish(1).wait()
        with pytest.raises(weightsync.Fenced):
            older.publish(1).wait()


def test_an_adapter_that_does_not_fit_is_refused_while_the_last_version_serves(vllm, versions):
    with publisher_of(versions.trainer("lora", "a"), vllm, "kept") as publisher:
        publisher.publish(1).wait()
    other_base = versions.trainer("lora")
    other_base.base_model.model.model.norm.weight.data += 1
    for model, why in (
        (models.with_lora(versions.base(), r=16), "max_lora_rank"),
        (other_base, "model.norm.weight differs"),
    ):
        with publisher_of(model, vllm, "kept") as each, pytest.raises(weightsync.Error, match=why):
            each.publish(2).wait()
    assert says(vllm, "kept") == vllm.own["a"]
    with pytest.raises(weightsync.EngineError, match="base model has the name"):
        publisher_of(other_base, vllm, str(versions.start))


def test_names_that_no_one_publishes_to_use_up_nothing(vllm, versions):
    for number in range(260):
        call = {"call": "listen", "name": "", "publishes": False, "is_local": True}
        arguments = [json.dumps(call | {"serve_as": str(number)})]
        told, _ = vllm.ask("/collective_rpc", {"method": "weightsync", "args": arguments})[
            "results"
        ]
        assert told["answer"]["version"] is None
    with publisher_of(versions.trainer("lora"), vllm, "one more") as publisher:
        publisher.publish(1).wait()


def test_new_weights_withdraw_the_adapters_of_the_old_ones(vllm, versions):
    with (
        publisher_of(versions.trainer("lora", "a"), vllm, "old") as adapter,
        weightsync.Publisher(model := versions.base(), engines=vllm.url) as weights,
    ):
        adapter.publish(1).wait()
        weights.publish(1).wait()
        assert says(vllm, "old") == vllm.own["a"]
        versions.become(model, "b")
        weights.publish(2).wait()
        versions.assert_computes(vllm, model)
        with pytest.raises(urllib.error.HTTPError, match="404"):
            says(vllm, "old")
        with pytest.raises(weightsync.Mismatch, match="does not hold the adapter's own base"):
            adapter.publish(2).wait()
        model.load_state_dict(versions.base().state_dict())
        weights.publish(3).wait()
        adapter.publish(3).wait()
        assert says(vllm, "old") == vllm.own["a"]
