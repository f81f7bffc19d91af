"""Several publishers, each of which serves its own adapter from one real SGLang."""

import urllib.error
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

import models
import outside
import weightsync
from servers import ADMIN_KEY, PROMPT, serving_sglang

FLAGS = "--enable-lora --max-lora-rank=8 --lora-target-modules=all --lora-backend=torch_native"


@pytest.fixture(scope="module")
def sglang(versions):
    with serving_sglang(versions.start, *FLAGS.split(), "--tp-size=2", plugin=True) as server:
        yield server


def publisher_of(model, sglang, name, **options):
    options |= {"merge": False, "serve_as": name, "token": ADMIN_KEY}
    return weightsync.Publisher(model, engines=sglang.url, **options)


def generate(sglang, name, tokens=6, text=PROMPT):
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return sglang.ask("/generate", {"text": text, "lora_path": name, "sampling_params": sampling})


@torch.no_grad()
def by_peft(versions, model, tokens=6, text=PROMPT):
    prompt = versions.tokenizer(text, return_tensors="pt")
    options = {"max_new_tokens": tokens, "eos_token_id": None, "do_sample": False}
    return model.generate(**prompt, **options)[0, -tokens:].tolist()


def test_an_update_changes_only_its_own_adapter_and_radix_cache(sglang, versions):
    first, second = versions.trainer("lora", "a"), versions.trainer("lora", "b")
    with publisher_of(first, sglang, "one") as one, publisher_of(second, sglang, "two") as two:
        two.publish(0).wait()
        generate(sglang, "two")
        for step, letter in enumerate("aba"):
            versions.become(first, letter)
            assert one.publish(step).wait().bytes_sent < 1e6
            for name, model in (("one", first), ("two", second)):
                reply = generate(sglang, name)
                assert reply["output_ids"] == by_peft(versions, model)
                assert bool(reply["meta_info"]["cached_tokens"]) == (name == "two")
    assert by_peft(versions, first) != by_peft(versions, second)
    outside.until(lambda: sglang.log.read_text().count("adapter unloading completes") == 2 * 2)
    assert sglang.complete(model="any:one")["choices"][0]["text"] == versions.tokenizer.decode(
        by_peft(versions, first, 8)
    )


def test_a_rank_stabilised_adapter_keeps_its_scale(sglang, versions):
    config = peft.LoraConfig(r=8, lora_alpha=16, use_rslora=True, target_modules="all-linear")
    model = versions.become(peft.get_peft_model(versions.base(), config), "a")
    with publisher_of(model, sglang, "stabilised") as publisher:
        publisher.publish(1).wait()
    found = generate(sglang, "stabilised")["output_ids"]
    assert found == by_peft(versions, model) != by_peft(versions, versions.trainer("lora", "a"))


@pytest.mark.parametrize("in_flight", ["finish", "abort"])
def test_an_update_waits_for_no_request_and_ends_none_of_anothers(in_flight, sglang, versions):
    model = versions.trainer("lora", "a")
    old = by_peft(versions, model, 40, "Once")
    with (
        publisher_of(model, sglang, "own", in_flight=in_flight) as own,
        ThreadPoolExecutor() as pool,
    ):
        own.publish(1).wait()
        with sglang.slowed(0.15):
            mine, other = (
                pool.submit(generate, sglang, name, 40, "Once") for name in ("own", None)
            )
            outside.until(lambda: sglang.running() == 2)
            versions.become(model, "b")
            own.publish(2).wait()
            assert not other.done()
            assert generate(sglang, "own", 2)["output_ids"] == by_peft(versions, model, 2)
            assert other.result()["output_ids"] == by_peft(versions, versions.base(), 40, "Once")
            reply = mine.result()
    if in_flight == "abort":
        assert reply["meta_info"]["finish_reason"]["type"] == "abort"
    else:
        assert reply["output_ids"] == old


def test_an_adapter_that_does_not_fit_is_refused_while_the_last_version_serves(sglang, versions):
    with publisher_of(kept := versions.trainer("lora", "a"), sglang, "kept") as publisher:
        publisher.publish(1).wait()
    other_base = versions.trainer("lora")
    other_base.base_model.model.model.norm.weight.data += 1
    for model, why in (
        (models.with_lora(versions.base(), r=16), "max-lora-rank"),
        (models.with_lora(versions.base(), r=8, alpha_pattern={"q_proj": 3}), "alpha_pattern"),
        (other_base, "model.norm.weight differs"),
    ):
        with publisher_of(model, sglang, "kept") as it, pytest.raises(weightsync.Error, match=why):
            it.publish(2).wait()
    assert generate(sglang, "kept")["output_ids"] == by_peft(versions, kept)


def test_new_weights_withdraw_the_adapters_of_the_old_ones(sglang, versions):
    model, trained = versions.base(), versions.trainer("lora", "a")
    with (
        publisher_of(trained, sglang, "old") as adapter,
        weightsync.Publisher(model, engines=sglang.url, token=ADMIN_KEY) as weights,
    ):
        adapter.publish(1).wait()
        weights.publish(1).wait()
        assert generate(sglang, "old")["output_ids"] == by_peft(versions, trained)
        versions.become(model, "b")
        weights.publish(2).wait()
        versions.assert_computes(sglang, model)
        with pytest.raises(urllib.error.HTTPError, match="400"):
            generate(sglang, "old")
        with pytest.raises(weightsync.Mismatch, match="does not hold the adapter's own base"):
            adapter.publish(2).wait()
        model.load_state_dict(versions.base().state_dict())
        weights.publish(3).wait()
        adapter.publish(3).wait()
        assert generate(sglang, "old")["output_ids"] == by_peft(versions, trained)
