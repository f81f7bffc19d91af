"""What users see of the rdma transport. The fixture `transport` runs many other tests over it."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import outside
import weightsync
from plain import model, send, value_of

LOOPBACK = "UCX on lo (TCP or shared memory, not RDMA)"
PROGRAM = """if True:
    import torch, weightsync
    engine = {"w": torch.zeros(9)}
    with (
        weightsync.Receiver(engine, listen="127.0.0.1:0") as own,
        weightsync.Publisher({"w": torch.ones(9)}, engines=own.url, transport="rdma") as publisher,
    ):
        publisher.publish(1)
    assert engine["w"].all()
"""


def test_the_report_explain_and_doctor_say_that_it_is_not_rdma(receive, publish_to):
    receiver, trainer = receive(engine := model()), model()
    publisher = publish_to(trainer, receiver, transport="rdma")
    assert f"over rdma, with {LOOPBACK}." in str(publisher.explain())
    (report,) = send(publisher, trainer, 3).wait().engines
    assert (report.transport, report.backend, value_of(engine)) == ("rdma", LOOPBACK, 3)
    for check, arguments in (("RDMA", []), ("rdma", [receiver.url])):
        status, found = outside.doctor(*arguments)
        assert (status, found[check]["verdict"]) == (0, "missing")
        assert LOOPBACK in found[check]["text"]


def test_it_never_falls_back_on_a_network_without_rdma(receive, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "eth0")
    with pytest.raises(weightsync.EngineError, match="has no active RDMA device"):
        weightsync.Publisher(model(), engines=receive(model()).url, transport="rdma")


def test_a_program_that_has_used_it_exits_cleanly():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=120)


def test_with_no_nixl_the_error_says_what_to_install(tmp_path):
    for package in Path(sysconfig.get_path("platlib")).iterdir():
        if "nixl" not in package.name:
            (tmp_path / package.name).symlink_to(package)
    program = f"import site; site.addsitedir({os.fspath(tmp_path)!r})\n{PROGRAM}"
    done = subprocess.run(
        [sys.executable, "-S", "-c", program], capture_output=True, text=True, timeout=120
    )
    assert "NIXL is not installed" in done.stderr and "pip install nixl-cu13" in done.stderr
