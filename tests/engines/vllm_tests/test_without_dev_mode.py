"""A real vLLM with our endpoint plugin in place of its dev mode."""

import json
import socket
import urllib.error

import pytest

import outside
import weightsync
from servers import PLUGIN, Vllm, serving

TOKEN = "a-token-for-the-plugin"
SETTINGS = {"VLLM_SERVER_DEV_MODE": "0", "VLLM_PLUGINS": "weightsync,plain_cpu"}


@pytest.fixture(scope="module")
def vllm(versions):
    flags = *PLUGIN, "--data-parallel-size=2"  # which has two API servers
    with serving(versions.start, *flags, **SETTINGS, WEIGHTSYNC_TOKEN=TOKEN) as server:
        yield server


def as_caller(vllm, token):
    caller = Vllm(vllm.url, vllm.log)
    caller.headers = {"Authorization": f"Bearer {token}"} if token else {}
    return caller


def rpc(call):
    return {"method": "weightsync", "args": [json.dumps(call)]}


def test_it_takes_versions(vllm, versions):
    model = versions.trainer("full")
    with weightsync.Publisher(model, engines=vllm.url, token=TOKEN, in_flight="keep") as publisher:
        for step, letter in enumerate("aba", 1):
            versions.become(model, letter)
            publisher.publish(step).wait()
            for _ in range(2):
                versions.assert_computes(vllm, model)
    (status,) = json.loads(outside.run("status", "--json", "--token", TOKEN, vllm.url).stdout)
    assert (status["version"], status["workers"]) == (3, 2)


@pytest.mark.parametrize("token", ["", "wrong", TOKEN])
def test_no_caller_reaches_a_dev_route(token, vllm):
    calls = [(path, {}) for path in ("/pause", "/sleep", "/update_weights", "/reset_prefix_cache")]
    calls += [("/collective_rpc", {"method": "reload_weights"}), ("/collective_rpc", [])]
    calls += [("/collective_rpc", rpc({"call": name})) for name in ("load", "open", "name")]
    for path, body in calls:
        with pytest.raises(urllib.error.HTTPError, match=r"40[14]"):
            as_caller(vllm, token).ask(path, body)
    assert vllm.says()


def test_a_caller_without_the_token_is_told_of_it(vllm, versions):
    with pytest.raises(weightsync.EngineError, match="needs its WEIGHTSYNC_TOKEN"):
        weightsync.Publisher(versions.base(), engines=vllm.url)


def test_a_caller_cannot_choose_where_the_worker_sends_its_secret(vllm, versions):
    with (
        socket.create_server(("127.0.0.1", 0)) as elsewhere,
        weightsync.Publisher(versions.base(), engines=vllm.url, token=TOKEN, in_flight="keep") as p,
    ):
        call = {"call": "listen", "name": "slots", "publishes": True, "is_local": True, "token": ""}
        call["url"] = f"http://127.0.0.1:{elsewhere.getsockname()[1]}"
        as_caller(vllm, TOKEN).ask("/collective_rpc", rpc(call))
        p.publish(1).wait()
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):
            elsewhere.accept()
