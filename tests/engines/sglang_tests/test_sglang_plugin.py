"""A real SGLang with the plugin, on one worker."""

import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fleet_cases
import outside
import weightsync
from servers import ADMIN_KEY, serving_sglang

TOKEN = f"--token={ADMIN_KEY}"


@pytest.fixture(scope="module")
def sglang(versions):
    port = outside.free_port()
    flags = {"plugin": True, "WEIGHTSYNC_LISTEN": f"127.0.0.1:{port}"}
    with serving_sglang(versions.start, "--served-model-name=policy", **flags) as server:
        server.control_port, server.status_at_start = port, fleet_cases.status_of(server, ADMIN_KEY)
        yield server


def publishing(model, sglang, **options):
    return weightsync.Publisher(model, engines=sglang.url, token=ADMIN_KEY, **options)


@pytest.mark.parametrize(
    ("kind", "transport"), [("full", "shm"), ("lora", "tcp"), ("full", "rdma")]
)
def test_after_each_sync_it_says_what_a_cold_start_says_under_its_own_name(
    kind, transport, sglang, versions
):
    model = versions.trainer(kind)
    with serving_sglang(versions.folder(kind, "b")) as cold:
        expected = cold.says()
    with publishing(model, sglang, transport=transport) as publisher:
        for step, letter in enumerate("ab", 1):
            versions.become(model, letter)
            assert publisher.publish(step).wait().engines[0].transport == transport
            said = sglang.says()
            versions.assert_computes(sglang, model)  # from the radix cache
    assert said == expected
    assert [each["id"] for each in sglang.ask("/v1/models")["data"]] == ["policy"]


def test_the_commands_the_metrics_and_a_rollback_work(sglang, versions, tmp_path):
    assert (sglang.status_at_start["state"], sglang.status_at_start["version"]) == ("serving", None)
    assert outside.run("push", TOKEN, versions.folder("full", "b"), sglang.url).returncode == 0
    versions.assert_computes(sglang, model := versions.trainer("full", "b"))
    with publishing(model, sglang, checkpoints=tmp_path) as publisher:
        publisher.publish(1, save=True).wait()
        versions.become(model, "a")
        publisher.publish(2).wait()
        status, found = outside.doctor(sglang.url, TOKEN)
        assert (status, outside.verdicts(found, "control", "shm", "tcp")) == (0, ["works"] * 3)
        assert fleet_cases.metrics_on(sglang.control_port)["weightsync_version"] == "2"
    done = outside.run("rollback", TOKEN, sglang.url, f"--from={tmp_path}")
    assert done.returncode == 0, done.stderr
    assert sglang.version() == "1"
    versions.assert_computes(sglang, versions.trainer("full", "b"))


def test_another_model_nan_or_an_adapter_is_refused_while_it_serves(sglang, versions):
    with publishing(model := versions.trainer("full"), sglang) as publisher:
        publisher.publish(1).wait()
    before, tensors = sglang.checksums(), model.state_dict()
    for wrong, options, why in (
        (tensors | {"model.norm.weight": torch.ones(5)}, {}, "model.norm.weight"),
        (tensors | {"model.norm.weight": torch.full([128], torch.nan)}, {}, "NaN"),
        (versions.trainer("lora"), {"merge": False}, "serve_as=NAME"),
        (versions.trainer("lora"), {"merge": False, "serve_as": "a"}, "--enable-lora"),
    ):
        with pytest.raises(weightsync.Error, match=why), publishing(wrong, sglang, **options) as it:
            it.publish(2).wait()
    assert (sglang.checksums(), sglang.is_paused(), sglang.version()) == (before, False, "1")


@pytest.mark.parametrize("token", [None, "wrong"])
def test_a_caller_without_its_key_is_told_what_to_pass(token, sglang, versions):
    with pytest.raises(
        weightsync.EngineError, match="needs SGLang's API key, or else its admin key"
    ):
        weightsync.Publisher(versions.base(), engines=sglang.url, token=token)


@pytest.mark.parametrize("body", [b"", b"[]", b'{"call": "load"}', b"\xff", b" " * 5000])
def test_its_route_takes_nothing_but_a_request_for_the_port(body, sglang):
    status, _ = outside.request(sglang.url, "/weightsync", body, **sglang.headers)
    assert status == (413 if len(body) > 4096 else 400)


def test_it_outlives_a_trainer_that_dies_in_the_transfer(sglang, versions):
    fleet_cases.assert_outlives_a_trainer_that_dies_in_the_transfer(sglang, versions, ADMIN_KEY)


def test_a_trainer_that_dies_in_the_drain_leaves_it_serving_one_whole_version(sglang, versions):
    with publishing(versions.trainer("full", "a"), sglang) as publisher:
        publisher.publish(4).wait()
    script = (
        "import sys, transformers, weightsync\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
        "publisher = weightsync.Publisher(model, engines=sys.argv[2], token=sys.argv[3])\n"
        "print(flush=True)\n"
        "sys.stdin.read()\n"
        "publisher.publish(5).wait()\n"
    )
    command = [sys.executable, "-c", script, versions.folder("full", "b"), sglang.url, ADMIN_KEY]
    with sglang.slowed(0.1), ThreadPoolExecutor() as pool:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
            trainer.stdout.readline()
            long = pool.submit(sglang.generate, 60)
            outside.until(sglang.running)
            trainer.stdin.close()
            outside.until(lambda: fleet_cases.status_of(sglang, ADMIN_KEY)["staged"])
            trainer.kill()
        assert long.result() == ("length", ["4"])
        _, (served,) = sglang.generate(2)
    versions.assert_computes(sglang, versions.trainer("full", {"4": "a", "5": "b"}[served]))


def test_replicas_pass_versions_on(sglang, versions, caplog):
    with serving_sglang(versions.start, plugin=True) as second:
        fleet_cases.assert_replicas_pass_versions_on(sglang, second, versions, caplog, ADMIN_KEY)


def test_it_catches_up_after_a_restart_from_random_weights(versions):
    def start(port):
        return serving_sglang(versions.start, "--load-format=dummy", plugin=True, port=port)

    fleet_cases.assert_catches_up_after_a_restart(start, versions, ADMIN_KEY)


def test_a_flag_with_which_no_update_is_right_is_named_and_it_serves_all_the_same(versions):
    flags = "--tokenizer-worker-num=2", "--served-model-name=policy"
    with serving_sglang(versions.start, *flags, plugin=True) as sglang:
        with pytest.raises(weightsync.EngineError, match="with --tokenizer-worker-num"):
            publishing(versions.base(), sglang)
        assert "--tokenizer-worker-num" in json.dumps(outside.doctor(sglang.url, TOKEN))
        versions.assert_computes(sglang, versions.base())


def test_a_grammar_that_is_being_compiled_only_delays_a_version(versions):
    def generate(number):
        sampling = {"max_new_tokens": 3, "regex": f"[a-z]{{1,{number + 50}}}( [a-z]+){{1,40}}"}
        return sglang.ask("/generate", {"text": "Once", "sampling_params": sampling})["text"]

    model = versions.trainer("full")
    with (
        serving_sglang(versions.start, "--grammar-backend=xgrammar", plugin=True) as sglang,
        publishing(model, sglang, in_flight="keep") as publisher,
        ThreadPoolExecutor(3) as pool,
    ):
        texts = [pool.submit(generate, number) for number in range(30)]
        for step in itertools.takewhile(lambda _: not texts[-1].done(), itertools.count()):
            publisher.publish(step).wait()
        assert (
            all(each.result() for each in texts) and "Cache not flushed" in sglang.log.read_text()
        )
        versions.assert_computes(sglang, model)
