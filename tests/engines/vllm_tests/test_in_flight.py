"""What becomes of a real vLLM's requests during a swap, with the plugin and without."""

import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import models
import outside
import weightsync
from servers import PLUGIN, serving, small_experts, spans_of

# Four requests of 150 tokens need 20 blocks.
SMALL_CACHE = "--block-size=32", "--num-gpu-blocks-override=13", "--max-model-len=384"
KINDS = {"plugin": PLUGIN, "stock": ()}
RELOAD_MODES = {"plugin": "auto", "stock": "layerwise"}


@pytest.fixture(scope="module", params=KINDS)
def vllm(request, versions):
    flags = *SMALL_CACHE, *KINDS[request.param]
    with serving(versions.start, *flags, VLLM_RELOAD_MODE=RELOAD_MODES[request.param]) as server:
        yield server


def generate(vllm, tokens, prompt="Once"):
    reply = vllm.complete(
        prompt=prompt, max_tokens=tokens, ignore_eos=True, return_weight_versions=True
    )
    return reply["choices"][0]["finish_reason"], spans_of(reply)


@contextlib.contextmanager
def at_step_1(vllm, model, step_seconds, **options):
    with (
        weightsync.Publisher(model, engines=vllm.url, **options) as publisher,
        ThreadPoolExecutor(8) as pool,
    ):
        publisher.publish(1).wait()
        with vllm.slowed(step_seconds):
            yield publisher, pool


def begin(vllm, pool, tokens):
    request = pool.submit(generate, vllm, tokens)
    outside.until(lambda: vllm.metric("num_requests_running"))
    return request


@pytest.mark.parametrize(
    ("in_flight", "fate"),
    [("finish", ("length", ["1"])), ("keep", ("length", ["1", "2"])), ("abort", ("abort", ["1"]))],
)
def test_a_request_meets_the_chosen_fate_and_new_ones_only_wait(in_flight, fate, vllm, versions):
    with at_step_1(vllm, versions.base(), 0.1, in_flight=in_flight) as (publisher, pool):
        long = begin(vllm, pool, 60)
        update = pool.submit(lambda: publisher.publish(2).wait())
        outside.until(lambda: update.done() or vllm.is_paused())
        assert generate(vllm, 2) == ("length", ["2"])
        update.result()
        assert long.result() == fate


def test_preempted_requests_finish_on_the_old_version_while_new_ones_keep_coming(vllm, versions):
    is_over = threading.Event()

    def keep_asking():
        fates = []
        while not is_over.is_set():
            fates.append(generate(vllm, 4))
        return fates

    with at_step_1(vllm, versions.base(), 0.05, timeout=200) as (publisher, pool):
        before = vllm.metric("num_preemptions_total")
        long = [pool.submit(generate, vllm, 150, f"Story {i}") for i in range(4)]
        outside.until(lambda: vllm.metric("num_preemptions_total") > before)
        short = [pool.submit(keep_asking) for _ in range(2)]
        try:
            publisher.publish(2).wait()
        finally:
            is_over.set()
        assert [each.result() for each in long] == [("length", ["1"])] * 4
        for fate in (fate for each in short for fate in each.result()):
            assert fate in (("length", ["1"]), ("length", ["2"]))


def test_a_preempted_request_that_was_aborted_holds_up_no_later_version(vllm, versions):
    with at_step_1(vllm, versions.base(), 0.03) as (publisher, pool):
        before = vllm.metric("num_preemptions_total")
        for i in range(4):
            pool.submit(generate, vllm, 150, f"Story {i}")
        outside.until(lambda: vllm.metric("num_preemptions_total") > before)
        vllm.ask("/abort_requests", {})
        requests = [pool.submit(generate, vllm, 60) for _ in range(6)]
        outside.until(lambda: vllm.metric("num_requests_waiting") == 2)
        publisher.publish(2).wait()
        assert all(len(each.result()[1]) == 1 for each in requests)


def assert_outlasts_the_timeout(vllm, model):
    with at_step_1(vllm, model, 0.2, drain_timeout=9) as (publisher, pool):
        begin(vllm, pool, 300)
        with pytest.raises(weightsync.EngineError, match="in_flight='keep' or 'abort'"):
            publisher.publish(2).wait()
        outside.until(lambda: not vllm.is_paused())
        assert generate(vllm, 2) == ("length", ["1"])
        vllm.ask("/abort_requests", {})
        publisher.publish(3).wait()
        assert not vllm.is_paused()
        assert generate(vllm, 2) == ("length", ["3"])


def test_requests_that_outlast_the_timeout_go_on_and_the_version_is_dropped(vllm, versions):
    assert_outlasts_the_timeout(vllm, versions.base())


def test_requests_that_the_user_has_frozen_are_not_carried_into_a_version(vllm, versions):
    with at_step_1(vllm, versions.base(), 0.1) as (publisher, pool):
        long = begin(vllm, pool, 30)
        vllm.ask("/pause?mode=keep", {})
        with pytest.raises(weightsync.EngineError, match="paused with half-generated requests"):
            publisher.publish(2).wait()
        assert vllm.is_paused()
        vllm.ask("/resume", {})
        assert long.result() == ("length", ["1"])

        vllm.ask("/pause?mode=keep", {})
        publisher.publish(3).wait()
        assert (vllm.is_paused(), vllm.version()) == (True, "3")
        vllm.ask("/resume", {})


def test_the_pause_of_a_trainer_that_dies_in_the_drain_ends_with_the_next_version(vllm, versions):
    script = (
        "import sys, safetensors.torch, weightsync\n"
        "tensors = safetensors.torch.load_file(sys.argv[1])\n"
        "publisher = weightsync.Publisher(tensors, engines=sys.argv[2])\n"
        "print(flush=True)\n"
        "sys.stdin.read()\n"
        "publisher.publish(5).wait()\n"
    )
    command = [sys.executable, "-c", script, versions.start / "model.safetensors", vllm.url]
    with ThreadPoolExecutor() as pool, vllm.slowed(0.1):
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
            trainer.stdout.readline()
            long = begin(vllm, pool, 50)
            trainer.stdin.close()
            outside.until(vllm.is_paused)
            trainer.kill()
        assert len(long.result()[1]) == 1
        with weightsync.Publisher(versions.base(), engines=vllm.url) as publisher:
            publisher.publish(6).wait()
        assert (vllm.is_paused(), vllm.version()) == (False, "6")


@pytest.mark.parametrize("kind", KINDS)
def test_experts_under_data_parallelism_serve_again_after_a_drain_times_out(
    kind, versions, tmp_path
):
    torch.manual_seed(0)
    config = small_experts(versions.tokenizer)
    model = versions.save_small(tmp_path, transformers.Qwen3MoeForCausalLM(config))
    flags = "--data-parallel-size=2", "--api-server-count=1", *KINDS[kind]
    with serving(tmp_path, *flags, VLLM_RELOAD_MODE=RELOAD_MODES[kind]) as vllm:
        versions.assert_computes(vllm, model)
        models.perturb(model)
        assert_outlasts_the_timeout(vllm, model)
        versions.assert_computes(vllm, model)
