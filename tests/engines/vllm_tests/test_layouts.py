"""Real vLLM servers with several workers, each of which receives only its own slices."""

import json
import re
import resource
from pathlib import Path

import pytest
import torch
import transformers

import models
import outside
import weightsync
from servers import PLUGIN, serving, small_experts, small_llama

REPLICAS = "--data-parallel-size=2", "--api-server-count=1"
LAYOUTS = {
    "tensor": (small_llama, "--tensor-parallel-size=2"),
    "pipeline": (
        lambda it: small_llama(it, tie_word_embeddings=True),
        "--pipeline-parallel-size=2",
    ),
    "data": (small_llama, *REPLICAS),
    "expert": (small_experts, "--tensor-parallel-size=2", "--enable-expert-parallel"),
    "traced": (small_experts, "--tensor-parallel-size=2"),  # vLLM is told to make no load plan
    "data_and_expert": (small_experts, *REPLICAS, "--enable-expert-parallel"),
}
only_tensor_parallel = pytest.mark.parametrize("served", ["tensor"], indirect=True)


@pytest.fixture(scope="module", params=LAYOUTS)
def served(request, versions, tmp_path_factory):
    configure, *flags = LAYOUTS[request.param]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(configure(versions.tokenizer))
    versions.save_small(folder := tmp_path_factory.mktemp("start"), model)
    mode = "layerwise" if request.param == "traced" else "auto"
    with serving(folder, *PLUGIN, *flags, VLLM_RELOAD_MODE=mode) as vllm:
        vllm.is_traced = "gives each slice to vLLM's loader" in vllm.log.read_text()
        assert vllm.is_traced == (request.param == "traced")
        versions.assert_computes(vllm, model)  # planning has left the weights as they were
        yield vllm, model


def verify(*subjects):
    done = outside.run("verify", "--json", *subjects)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_each_worker_gets_only_its_slices_and_holds_what_its_own_loader_gives_it(
    transport, served, versions, tmp_path
):
    vllm, model = served
    with weightsync.Publisher(model, engines=vllm.url, transport=transport) as publisher:
        for step in (1, 2):
            before = vllm.parameters()
            models.perturb(model)
            sent = publisher.publish(step).wait().bytes_sent
            versions.assert_computes(vllm, model)
    synced = vllm.parameters()
    assert len(synced) == 2 and synced != before
    assert sent == sum(size for held in synced.values() for _, size, _ in held.values())

    model.save_pretrained(tmp_path)
    report = verify(vllm.url, tmp_path)
    (own, _), is_equal = report["weights"], report["equal"]
    assert (is_equal, own["repacked"]) == (True, own["tensors"] * vllm.is_traced)
    vllm.reload(tmp_path)
    assert vllm.parameters() == synced


def test_a_delta_reaches_every_worker(served, versions):
    vllm, model = served
    with weightsync.Publisher(model, engines=vllm.url, transport="tcp", delta=True) as publisher:
        full = publisher.publish(1).wait().bytes_sent
        for step in (2, 3):
            for parameter in model.parameters():
                parameter.data.view(-1)[step::101] += 0.05
            assert publisher.publish(step).wait().bytes_sent < full / 20
            versions.assert_computes(vllm, model)


@only_tensor_parallel
def test_verify_finds_a_weight_that_has_changed_on_one_worker(served):
    vllm, model = served
    with weightsync.Publisher(model, engines=vllm.url) as publisher:
        publisher.publish(1).wait()
        assert verify(vllm.url)["weights"][0]["damage"] == []
        name = "model.layers.1.mlp.down_proj.weight"
        vllm.ask("/collective_rpc", {"method": "damage", "args": [name, "1"]})
        assert verify(vllm.url)["weights"][0]["damage"] == [
            f"{name} has changed since it was committed"
        ]
        vllm.sleep_and_forget()
        assert "vLLM is asleep" in outside.run("verify", vllm.url).stderr
        vllm.ask("/wake_up", {})
        assert verify(vllm.url)["weights"][0]["damage"] == []


@only_tensor_parallel
def test_if_one_worker_cannot_stage_none_commits(served, versions):
    vllm, model = served
    with weightsync.Publisher(model, engines=vllm.url, transport="shm") as publisher:
        before = vllm.parameters()
        models.perturb(model)
        second = int(re.search(r"Worker_TP1 pid=(\d+)", vllm.log.read_text())[1])
        mapped = int(Path(f"/proc/{second}/statm").read_text().split()[0]) * resource.getpagesize()
        limits = resource.prlimit(second, resource.RLIMIT_AS)
        resource.prlimit(second, resource.RLIMIT_AS, (mapped + (20 << 20), limits[1]))
        try:
            with pytest.raises(weightsync.EngineError, match="worker 1"):
                publisher.publish(1).wait()
        finally:
            resource.prlimit(second, resource.RLIMIT_AS, limits)
        assert not vllm.is_paused() and vllm.parameters() == before
        publisher.publish(2).wait()
    versions.assert_computes(vllm, model)


@only_tensor_parallel
def test_a_parameter_that_has_moved_still_gets_each_version(served, versions):
    vllm, model = served
    with weightsync.Publisher(model, engines=vllm.url) as publisher:
        publisher.publish(1).wait()
        vllm.ask(
            "/collective_rpc", {"method": "move", "args": ["model.layers.0.mlp.down_proj.weight"]}
        )
        for step in (2, 3):
            models.perturb(model)
            publisher.publish(step).wait()
            versions.assert_computes(vllm, model)


@pytest.mark.parametrize("phase", ["prepare", "load_into"])
def test_if_a_worker_dies_the_trainer_hears_of_it_and_no_mixture_is_served(phase, versions):
    model = versions.trainer("full")
    with (
        serving(versions.start, *PLUGIN, "--tensor-parallel-size=2") as vllm,
        weightsync.Publisher(model, engines=vllm.url, timeout=30) as publisher,
    ):
        vllm.ask("/collective_rpc", {"method": "die_at", "args": [phase, "1"]})
        with pytest.raises(weightsync.EngineError, match="cannot publish step 1"):
            publisher.publish(1).wait()
        with pytest.raises(OSError):
            vllm.says()
