"""With no token, only an engine's own user and root may use it. The other users here are real."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
import safetensors.torch

import outside
from outside import request
from plain import model, value_of

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="it runs programs as other users")

OWNER, OTHER = 61001, 61002
CALLS = (
    "open attach receive stage commit abort verify release rollback leave probe watch restage "
    "hold abort_rollback offer_download download"
)


@pytest.fixture(autouse=True)
def no_token_from_outside(monkeypatch):
    monkeypatch.delenv("WEIGHTSYNC_TOKEN", raising=False)


@pytest.fixture(scope="module")
def public():
    """A folder that all may read, with the command and a checkpoint whose weights are 7."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(outside.COMMAND, folder)
        (weights := Path(folder, "weights")).mkdir()
        safetensors.torch.save_file(model(7).state_dict(), weights / "model.safetensors")
        for path in (Path(folder), *Path(folder).rglob("*")):
            path.chmod(0o755)
        yield Path(folder)


@pytest.fixture
def run_as(public):
    def run_as(user, *arguments):
        command = [public / "weightsync", *arguments]
        done = subprocess.run(command, user=user, capture_output=True, text=True, timeout=60)
        return done.returncode, done.stdout + done.stderr

    return run_as


@pytest.fixture
def relay_to(public, stack):
    """Starts a relay, which is an engine that needs no Python, and gives its URL."""

    def relay_to(url, *options, prefix=(), **popen):
        command = [*prefix, public / "weightsync", "relay", "--listen=127.0.0.1:0", url, *options]
        relay = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen)
        stack.enter_context(relay)
        stack.callback(relay.kill)
        return relay.stdout.readline().split()[-1]

    return relay_to


def socket_of(user, url):
    with outside.acting_as(user):
        made = socket.socket()
    made.settimeout(30)
    made.connect(("127.0.0.1", int(url.rsplit(":")[-1])))
    return made


def status_for(user, url, line):
    with socket_of(user, url) as caller:
        head = "HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: 2"
        caller.sendall(f"{line} {head}\r\n\r\n{{}}".encode())
        return int(caller.makefile("rb").readline().split()[1])


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_another_user_can_neither_change_nor_read_the_weights(
    receive, publish_to, public, run_as, host
):
    interfaces = Path("/proc/net/if_inet6")
    if host == "[::1]" and not (interfaces.exists() and " lo" in interfaces.read_text()):
        pytest.skip("this machine has no IPv6")
    receiver, sink = receive(engine := model(), listen=f"{host}:0"), receive(model(), insecure=True)
    publish_to(model(1), receiver).publish(1).wait()
    for command in (
        ["push", public / "weights", receiver.url, "--force"],
        ["push", receiver.url, sink.url],
        ["verify", public / "weights", receiver.url],
        ["rollback", receiver.url],
        ["status", receiver.url],
        ["doctor", receiver.url],
    ):
        code, said = run_as(OTHER, *command)
        assert code != 0 and f"from user {OTHER}. Set WEIGHTSYNC_TOKEN" in " ".join(said.split())
    assert (receiver.version, sink.version, value_of(engine)) == (1, None, 1)


def test_every_control_route_is_guarded_and_probes_are_not(receive):
    url = receive(model()).url
    for line in ("GET /v1/weights", "GET /v1/weights/slots/", "GET /v1/%77eights/slots"):
        assert (status_for(OTHER, url, line), status_for(0, url, line)) == (403, 200)
    for call in CALLS.split():
        assert status_for(OTHER, url, f"POST /v1/weights/{call}") == 403
    for path in ("/health", "/ready", "/metrics"):
        assert status_for(OTHER, url, f"GET {path}") == 200


@pytest.mark.parametrize(
    "options,flags", [({"insecure": True}, []), ({"token": "t"}, ["--token=t"])]
)
def test_a_token_or_insecure_admits_another_user(receive, public, run_as, options, flags):
    receiver = receive(engine := model(), **options)
    assert run_as(OTHER, "push", public / "weights", receiver.url, *flags)[0] == 0
    assert value_of(engine) == 7


def test_an_engine_that_is_not_roots_admits_its_user_and_root(receive, relay_to, public, run_as):
    behind = receive(model(), insecure=True)
    url = relay_to(behind.url, user=OWNER)
    for user, is_admitted in [(OTHER, False), (OWNER, True), (0, True)]:
        before = behind.version_id
        assert (run_as(user, "push", public / "weights", url)[0] == 0) == is_admitted
        assert (behind.version_id != before) == is_admitted


def test_a_caller_that_has_closed_its_socket_is_not_taken_for_root(receive, publish_to):
    receiver = receive(model(), swap="flip")
    publisher = publish_to(model(), receiver)
    for step in (1, 2):
        publisher.publish(step).wait()
    head = b"HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: 2"
    for _ in range(20):
        with socket_of(OTHER, receiver.url) as caller:  # the call leaves as the socket closes
            caller.send(b"POST /v1/weights/rollback %s\r\n\r\n{}" % head, socket.MSG_MORE)
    assert request(receiver.url, "/v1/weights/verify", {})[1]["version"] == 2
    receiver.close()  # which waits for those calls
    assert receiver.version == 2


def test_a_user_namespace_that_hides_who_calls_needs_a_token(receive, relay_to):
    unshare = ["unshare", "--user"]  # in which every user has one id, as has the relay's own
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], timeout=60).returncode:
        pytest.skip("this machine has no user namespaces")
    behind = receive(model()).url
    url = relay_to(behind, prefix=unshare)
    assert status_for(OTHER, url, "GET /v1/weights") == 403
    message = request(url, "/v1/weights")[1]["error"]["message"]
    assert "does not say which user" in message and "Set WEIGHTSYNC_TOKEN" in message
    url = relay_to(behind, "--token=t", prefix=unshare)
    assert request(url, "/v1/weights", Authorization="Bearer t")[0] == 200
    url = relay_to(behind, prefix=[*unshare, "--map-root-user"])
    assert [status_for(user, url, "GET /v1/weights") for user in (0, OTHER)] == [200, 403]
