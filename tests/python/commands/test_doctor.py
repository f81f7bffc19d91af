import importlib.metadata
import os
import socket
from pathlib import Path

import pytest
import torch

import models
import outside
import plain
from outside import doctor, verdicts
from stand_ins import ADMIN_KEY, Sglang, Vllm
from suite import throttle


def test_it_sees_the_machine_as_torch_does():
    status, found = doctor()
    assert status == 0
    assert found["shared memory"]["verdict"] == "works"
    level = torch.backends.cpu.get_cpu_capability().lower()
    assert not level.startswith("avx") or found["CPU"]["text"].startswith(level)
    for package in ("torch", "transformers", "peft"):
        assert f"{package} {importlib.metadata.version(package)}" in found["Python"]["text"]
    assert (found["CUDA"]["verdict"] == "works") == torch.cuda.is_available()
    assert torch.cuda.is_available() or "nvidia-smi" in found["CUDA"]["fix"]


@pytest.mark.parametrize("token", [None, "secret"])
def test_it_reaches_an_engine_both_ways_and_leaves_its_trainer_be(receive, publish_to, token):
    engine, trainer = plain.model(), plain.model()
    receiver = receive(engine, token=token)
    publisher = publish_to(trainer, receiver, token=token)
    plain.send(publisher, trainer, 7).wait()
    status, found = doctor(receiver.url, *(["--token", token] if token else []))
    assert status == 0
    assert set(verdicts(found, "control", "token", "state", "shm", "tcp")) == {"works"}
    assert found["token"]["text"] == ("accepted" if token else "none is needed")
    assert "step 7, swap mode flip, a trainer is connected" in found["state"]["text"]
    assert found["nccl"]["verdict"] == "missing"
    plain.send(publisher, trainer, 8).wait()
    assert plain.value_of(engine) == 8


@pytest.mark.parametrize(
    ("given", "said"), [([], "needs a token"), (["--token=wrong"], "not the engine's")]
)
def test_a_token_that_will_not_do_fails(receive, given, said):
    status, found = doctor(receive(plain.model(), token="secret").url, *given)
    assert status == 1
    assert said in found["control"]["text"] and "WEIGHTSYNC_TOKEN" in found["control"]["text"]


@pytest.mark.parametrize(("accepts", "said"), [(False, "cannot connect"), (True, "timed out")])
def test_an_engine_that_does_not_answer_fails_and_the_others_are_checked(receive, accepts, said):
    url = receive(plain.model()).url
    with outside.dead_engine(accepts) as dead:
        done = outside.run("doctor", dead, url, "--timeout=1")
    _, of_dead, of_live = done.stdout.split("\n\n")
    assert done.returncode == 1
    assert "fails" in of_dead and said in of_dead
    assert "fails" not in of_live and "is reached" in of_live


@pytest.mark.parametrize(("is_taken", "said"), [(False, "refused"), (True, "something else")])
def test_it_finds_a_data_port_that_is_not_forwarded(receive, stack, is_taken, said):
    link = throttle.Throttle(1e9)
    outer = stack.enter_context(socket.socket())
    outer.bind((throttle.OUTER, 0))
    if is_taken:
        outer.listen()
    port = outer.getsockname()[1]
    receive(plain.model(), listen=f"{throttle.INNER}:{link.port}", data_port=port)
    _, found = doctor(f"{throttle.OUTER}:{link.port}")
    assert verdicts(found, "shm", "tcp") == ["works", "missing"]
    assert said in found["tcp"]["text"] and "--data-port" in found["tcp"]["fix"]


def listeners():
    """Of this process, by their inodes."""
    own = {os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()}
    tcp, local = (
        [line.split() for line in Path("/proc/net", name).read_text().splitlines()]
        for name in ("tcp", "unix")
    )
    inodes = [row[9] for row in tcp if row[3] == "0A"]
    inodes += [row[6] for row in local if row[3] == "00010000"]
    return {inode for inode in inodes if any(each.endswith(f"socket:[{inode}]") for each in own)}


def test_a_look_opens_no_listener(receive, publish_to):
    before = listeners()
    receiver = receive(plain.model())
    publisher = publish_to(plain.model(), receiver, transport="tcp")
    assert (opened := listeners()) > before
    assert doctor(receiver.url)[0] == outside.run("status", receiver.url).returncode == 0
    outside.request(receiver.url, "/v1/weights/probe", {})  # as a doctor that is interrupted
    publisher.explain()
    assert listeners() == opened


def test_it_names_the_flags_that_a_stock_engine_lacks():
    """The servers are stand-ins."""
    with Vllm(models.llama()) as vllm, Sglang(models.llama()) as sglang:
        status, found = doctor(vllm.url)
        assert (status, verdicts(found, "plugin", "nccl", "folder")) == (
            0,
            ["missing", "missing", "works"],
        )
        assert "--weight-transfer-config" in found["nccl"]["text"]
        vllm.missing = {"/server_info"}
        status, found = doctor(vllm.url)
        assert status == 1 and "VLLM_SERVER_DEV_MODE=1" in found["control"]["text"]
        status, found = doctor(sglang.url, f"--token={ADMIN_KEY}")
        assert status == 0 and "SGLang" in found["control"]["text"]
        assert vllm.calls == sglang.calls == []
