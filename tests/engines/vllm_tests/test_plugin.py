"""A real vLLM with our plugin."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import fleet_cases
import outside
import weightsync
from servers import PLUGIN, serving, spans_of


@pytest.fixture(scope="module")
def vllm(versions):
    with serving(versions.start, *PLUGIN) as server:
        server.said_at_start = server.says()
        server.seen_idle = look_at(server)
        yield server


def look_at(vllm):
    """What `status` and `doctor` say, and the ports that they and a look from elsewhere open."""

    def ports():
        listening = [each for each in psutil.net_connections() if each.status == "LISTEN"]
        (server,) = {each.pid for each in listening if vllm.url.endswith(f":{each.laddr.port}")}
        pids = {server, *(each.pid for each in psutil.Process(server).children(recursive=True))}
        return {each.laddr for each in listening if each.pid in pids}

    before = ports()
    (status,) = json.loads(outside.run("status", "--json", vllm.url).stdout)
    findings = outside.doctor(vllm.url)[1]
    call = {"call": "listen", "name": "", "publishes": False, "is_local": False}
    answer = vllm.ask("/collective_rpc", {"method": "weightsync", "args": [json.dumps(call)]})
    assert answer["results"][0]["answer"]["version"] == status["version"]
    return status, findings, ports() - before


def test_a_look_opens_no_port_and_moves_none(vllm, versions):
    status, findings, opened = vllm.seen_idle
    assert (status["state"], status["version"], opened) == ("serving", None, set())
    assert "has no port until a trainer" in findings["tcp"]["text"]
    with weightsync.Publisher(versions.base(), engines=vllm.url):
        pass
    _, findings, opened = look_at(vllm)
    assert (findings["tcp"]["verdict"], opened) == ("works", set())


def test_with_no_token_its_port_admits_only_its_user_and_stays_on_loopback(vllm):
    def listen(is_local):
        call = {"call": "listen", "name": "slots", "publishes": True, "is_local": is_local}
        arguments = [json.dumps(call | {"url": vllm.url, "token": ""})]
        told = vllm.ask("/collective_rpc", {"method": "weightsync", "args": arguments})
        return listen(is_local) if "is_opening" in told["results"][0] else told["results"][0]

    opened = listen(True)
    assert opened.keys() == {"port"}
    assert "Set WEIGHTSYNC_TOKEN" in listen(False)["error"]["message"]
    url = f"http://127.0.0.1:{opened['port']}"
    assert outside.request(url, "/v1/weights")[0] == 200
    if os.geteuid() == 0:
        with outside.acting_as(61002):
            assert outside.request(url, "/v1/weights")[0] == 403


def test_it_rolls_back_to_a_checkpoint(vllm, versions, tmp_path):
    model = versions.trainer("full", "a")
    with weightsync.Publisher(model, engines=vllm.url, checkpoints=tmp_path) as publisher:
        publisher.publish(1, save=True).wait()
        versions.become(model, "b")
        publisher.publish(2).wait()
        done = outside.run("rollback", vllm.url, "--from", tmp_path)
        assert done.returncode == 0, done.stderr
    assert not vllm.is_paused() and vllm.says() == versions.cold("full", "a")


def test_unchanged_weights_change_no_logit(vllm, versions):
    with weightsync.Publisher(versions.base(), engines=vllm.url) as publisher:
        assert publisher.publish(0).wait().engines[0].transport == "shm"
    assert vllm.says() == vllm.said_at_start


@pytest.mark.parametrize(
    ("kind", "transport"), [("full", "shm"), ("lora", "tcp"), ("full", "rdma")]
)
def test_after_each_sync_it_says_what_a_cold_start_says(kind, transport, vllm, versions):
    model = versions.trainer(kind)
    assert versions.cold(kind, "a") != versions.cold(kind, "b")
    with weightsync.Publisher(model, engines=vllm.url, transport=transport) as publisher:
        for step, letter in enumerate("aba", 1):
            versions.become(model, letter)
            publisher.publish(step).wait()
            assert vllm.says() == versions.cold(kind, letter)
            again = vllm.complete(return_weight_versions=True)
            assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
            assert spans_of(again) == [str(step)]


def test_after_a_delta_it_says_what_a_cold_start_says(vllm, versions):
    model = versions.trainer("full", "a")
    for parameter in model.parameters():
        parameter.data.view(-1)[::101] = 0
    with weightsync.Publisher(model, engines=vllm.url, transport="tcp", delta=True) as publisher:
        full = publisher.publish(1).wait().bytes_sent
        assert vllm.says() != versions.cold("full", "a")
        versions.become(model, "a")
        assert publisher.publish(2).wait().bytes_sent < full / 20
    assert vllm.says() == versions.cold("full", "a")


def test_it_comes_back_to_the_current_version_after_a_sleep_or_a_reload(vllm, versions):
    model = versions.trainer("full", "a")
    with weightsync.Publisher(model, engines=vllm.url) as publisher:
        publisher.publish(1).wait()
        vllm.sleep_and_forget()
        vllm.ask("/wake_up", {})
        assert vllm.says() == versions.cold("full", "a")

        vllm.sleep_and_forget()
        versions.become(model, "b")
        publisher.publish(2).wait()
        assert vllm.ask("/is_sleeping")["is_sleeping"]
    for tag in ("weights", "kv_cache"):
        vllm.ask(f"/wake_up?tags={tag}", {})
    assert vllm.says() == versions.cold("full", "b")
    vllm.reload()
    assert vllm.says() == versions.cold("full", "b")
    assert vllm.ask("/weight_info") == {"weight_version": "2"}


def test_a_sleep_after_a_failed_transfer_keeps_the_only_copy_of_the_version(vllm, versions):
    model = versions.trainer("full", "a")
    with weightsync.Publisher(model, engines=vllm.url, transport="tcp", delta=False) as publisher:
        publisher.publish(1).wait()
        model.model.norm.weight.data[0] = torch.nan
        with pytest.raises(weightsync.NonFinite):
            publisher.publish(2)
    vllm.ask("/sleep?level=2", {})
    vllm.ask("/wake_up", {})
    assert "weightsync sleeps at level 1" in vllm.log.read_text()
    assert vllm.says() == versions.cold("full", "a")


def test_another_model_or_nan_is_refused_while_it_serves(vllm, versions):
    vllm.ask("/reset_prefix_cache", {})
    before, model = vllm.says(), versions.base()
    with pytest.raises(weightsync.Mismatch, match=r"model\.norm\.weight .* not in the trainer"):
        weightsync.Publisher(model, engines=vllm.url, skip=r"model\.norm")
    with weightsync.Publisher(model, engines=vllm.url) as publisher:
        model.model.norm.weight.data[0] = torch.nan
        with pytest.raises(weightsync.NonFinite):
            publisher.publish(9)
    model.resize_token_embeddings(49160, mean_resizing=False)
    with pytest.raises(weightsync.Mismatch, match="vocabulary resized"):
        weightsync.Publisher(model, engines=vllm.url)
    with (
        weightsync.Publisher(versions.trainer("lora"), engines=vllm.url, merge=False) as publisher,
        pytest.raises(
            weightsync.EngineError, match="VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora"
        ),
    ):
        publisher.publish(9).wait()
    vllm.ask("/reset_prefix_cache", {})
    assert vllm.says() == before


def test_the_commands_and_takeovers_work_as_with_any_receiver(vllm, versions):
    older = weightsync.Publisher(versions.base(), engines=vllm.url)
    with older, weightsync.Publisher(versions.base(), engines=vllm.url) as newer:
        newer.publish(1).wait()
        with pytest.raises(weightsync.Fenced):
            older.publish(1).wait()
    assert outside.run("push", versions.folder("full", "a"), vllm.url).returncode == 0
    assert vllm.says() == versions.cold("full", "a")
    (status,) = json.loads(outside.run("status", "--json", vllm.url).stdout)
    assert (status["state"], status["version"]) == ("serving", 0)


def test_doctor_and_a_dry_run_leave_it_and_its_trainer_be(vllm, versions):
    model = versions.trainer("full", "a")
    with weightsync.Publisher(model, engines=vllm.url) as publisher:
        publisher.publish(1).wait()
        status, found = outside.doctor(vllm.url)
        assert status == 0
        assert outside.verdicts(found, "control", "token", "shm", "tcp") == ["works"] * 4
        assert found["token"]["text"] == "none is needed"
        assert "step 1," in found["state"]["text"]

        versions.become(model, "b")
        (told,) = publisher.explain().engines
        assert vllm.ask("/weight_info") == {"weight_version": "1"}
        (sent,) = publisher.publish(2).wait().engines
        assert (told.transport, told.bytes_sent) == (sent.transport, sent.bytes_sent)
    assert vllm.says() == versions.cold("full", "b")


def test_a_trainer_that_dies_during_the_swap_leaves_it_serving_one_whole_version(vllm, versions):
    vllm.ask("/reset_prefix_cache", {})
    before = vllm.version(), vllm.says()
    script = (
        "import sys, transformers, weightsync\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
        "publisher = weightsync.Publisher(model, engines=sys.argv[2])\n"
        "print(flush=True)\n"
        "sys.stdin.read()\n"
        "publisher.publish(5).wait()\n"
    )
    command = [sys.executable, "-c", script, versions.folder("full", "b"), vllm.url]
    with vllm.slowed(0.1), ThreadPoolExecutor() as pool:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
            trainer.stdout.readline()
            pool.submit(vllm.complete, prompt="Once", max_tokens=50, ignore_eos=True)
            outside.until(lambda: vllm.metric("num_requests_running"))
            trainer.stdin.close()
            outside.until(vllm.is_paused)
            trainer.kill()
        outside.until(lambda: not vllm.is_paused())
    vllm.ask("/reset_prefix_cache", {})
    assert (vllm.version(), vllm.says()) in (before, ("5", versions.cold("full", "b")))


def test_it_outlives_a_trainer_that_dies_in_the_transfer(vllm, versions):
    fleet_cases.assert_outlives_a_trainer_that_dies_in_the_transfer(vllm, versions)


def test_replicas_pass_versions_on(vllm, versions, caplog):
    with serving(versions.start, *PLUGIN) as second:
        fleet_cases.assert_replicas_pass_versions_on(vllm, second, versions, caplog)


def test_it_catches_up_after_a_restart_and_its_metrics_show_the_version(versions):
    control = outside.free_port()

    @contextlib.contextmanager
    def start(port):
        listen = {"WEIGHTSYNC_LISTEN": f"127.0.0.1:{control}"}
        with serving(versions.start, *PLUGIN, port=port, **listen) as vllm:
            yield vllm
            assert fleet_cases.metrics_on(control)["weightsync_version"] == vllm.version()

    fleet_cases.assert_catches_up_after_a_restart(start, versions)
