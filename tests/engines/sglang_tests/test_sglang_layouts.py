"""Real SGLang servers with the plugin and several workers, which receive only their slices."""

import json

import pytest
import torch
import transformers

import models
import outside
import weightsync
from servers import ADMIN_KEY, serving_sglang, small_experts, small_llama

LAYOUTS = {
    "tensor": (small_llama, "--tp-size=2"),
    "pipeline": (small_llama, "--pp-size=2"),
    "data": (small_llama, "--dp-size=2"),
    "expert": (small_experts, "--tp-size=2", "--ep-size=2"),
}
only_tensor_parallel = pytest.mark.parametrize("served", ["tensor"], indirect=True)


@pytest.fixture(scope="module", params=LAYOUTS)
def served(request, versions, tmp_path_factory):
    configure, *flags = LAYOUTS[request.param]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(configure(versions.tokenizer))
    versions.save_small(folder := tmp_path_factory.mktemp("start"), model)
    with serving_sglang(folder, *flags, plugin=True) as sglang:
        versions.assert_computes(sglang, model)  # tracing has left the model as it was
        yield sglang, model


def publishing(model, sglang, **options):
    return weightsync.Publisher(model, engines=sglang.url, token=ADMIN_KEY, **options)


def verify(*subjects):
    done = outside.run("verify", "--json", f"--token={ADMIN_KEY}", *subjects)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_each_worker_gets_only_its_slices_and_holds_what_its_own_loader_gives_it(
    transport, served, versions, tmp_path
):
    sglang, model = served
    with publishing(model, sglang, transport=transport, delta=False) as publisher:
        for step in (1, 2):
            before = sglang.checksums()
            models.perturb(model)
            sent = publisher.publish(step).wait().bytes_sent
            versions.assert_computes(sglang, model)
    synced = sglang.checksums()
    assert synced != before and sglang.version() == "2"
    assert sent == sum(each["bytes"] for each in sglang.workers())

    model.save_pretrained(tmp_path)
    report = verify(sglang.url, tmp_path)
    assert (report["equal"], report["weights"][0]["repacked"]) == (True, 0)
    sglang.ask("/update_weights_from_disk", {"model_path": str(tmp_path)})
    assert sglang.checksums() == synced


def test_a_delta_reaches_every_worker(served, versions):
    sglang, model = served
    with publishing(model, sglang, transport="tcp", delta=True) as publisher:
        full = publisher.publish(1).wait().bytes_sent
        for step in (2, 3):
            for parameter in model.parameters():
                parameter.data.view(-1)[step::101] += 0.05
            assert publisher.publish(step).wait().bytes_sent < full / 20
            versions.assert_computes(sglang, model)


def test_after_a_load_that_fails_on_the_last_worker_nothing_is_served_until_the_next_version(
    served, versions
):
    sglang, model = served
    with publishing(model, sglang) as publisher:
        models.perturb(model)
        sglang.fail(-1, "load_into")
        with pytest.raises(weightsync.EngineError, match="worker 1: a fault in load_into"):
            publisher.publish(1).wait()
        with pytest.raises(OSError):
            sglang.ask("/continue_generation", {})
        assert sglang.is_paused()
        publisher.publish(2).wait()
    assert not sglang.is_paused()
    versions.assert_computes(sglang, model)


@only_tensor_parallel
def test_if_one_worker_cannot_stage_none_commits(served, versions):
    sglang, model = served
    with publishing(model, sglang) as publisher:
        before = sglang.checksums()
        models.perturb(model)
        sglang.fail(1, "prepare")
        with pytest.raises(weightsync.EngineError, match=r"worker 1.*a fault in prepare"):
            publisher.publish(1).wait()
        assert not sglang.is_paused() and sglang.checksums() == before
        publisher.publish(2).wait()
    versions.assert_computes(sglang, model)


@only_tensor_parallel
def test_verify_finds_weights_that_have_changed_since_their_commit(served):
    sglang, model = served
    with publishing(model, sglang) as publisher:
        publisher.publish(1).wait()
        assert verify(sglang.url)["weights"][0]["damage"] == []
        sglang.ask("/weights_checker", {"action": "reset_tensors"})
        assert len(verify(sglang.url)["weights"][0]["damage"]) == len(model.state_dict())
        publisher.publish(2).wait()


@pytest.mark.parametrize("phase", ["prepare", "load_into"])
def test_if_a_worker_dies_the_trainer_hears_of_it_and_no_mixture_is_served(phase, versions):
    with (
        serving_sglang(versions.start, "--tp-size=2", plugin=True) as sglang,
        publishing(versions.trainer("full"), sglang, timeout=30) as publisher,
    ):
        sglang.fail(1, phase, "die")
        with pytest.raises(weightsync.EngineError, match="cannot publish step 1"):
            publisher.publish(1).wait()
        with pytest.raises(OSError):
            sglang.says()
