"""What a receiver refuses. test_tokens.py has the token."""

import contextlib
import http.server
import json
import os
import socket
import ssl
import subprocess
import threading
import urllib.request

import pytest
import safetensors.torch
import torch
import trustme

import outside
import weightsync
from outside import request
from peers import PROGRAM
from plain import model, shared_files, value_of


def connection_to(receiver):
    return socket.create_connection(("127.0.0.1", int(receiver.url.rsplit(":")[-1])), timeout=30)


@pytest.mark.parametrize(
    "path,body",
    [
        ("/v1/weights", None),
        ("/v1/weights/rollback", {}),
        ("/metrics", None),
        ("/v1/completions", {}),
    ],
)
@pytest.mark.parametrize(
    "header",
    [
        {"Host": "rebound.example:8001"},
        {"Host": "127.0.0.1.rebound.example"},
        {"Host": "localhost@rebound.example"},
        {"Origin": "https://page.example"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_a_web_page_cannot_drive_a_receiver(receive, path, body, header):
    assert request(receive(model()).url, path, body, **header)[0] == 403


@pytest.mark.parametrize("host", ["localhost:1", "LOCALHOST", "[::1]:2", socket.gethostname()])
def test_the_hosts_own_names_are_admitted(receive, host):
    assert request(receive(model()).url, "/v1/weights", Host=host)[0] == 200


def test_a_token_admits_any_name_and_a_probe_needs_none(receive):
    named = {"Host": "engine.example"}
    assert request(receive(model()).url, "/ready", **named)[0] == 200
    url = receive(model(), token="t").url
    assert request(url, "/v1/weights", Authorization="Bearer t", **named)[0] == 200


@pytest.mark.parametrize(
    "kind,status",
    [
        ("text/plain", 415),
        ("application/x-www-form-urlencoded", 415),
        ("Application/JSON; charset=utf-8", 200),
    ],
)
def test_a_call_must_say_that_it_is_json(receive, kind, status):
    assert request(receive(model()).url, "/v1/weights/verify", {}, kind)[0] == status


def test_a_call_that_was_damaged_on_the_way_is_refused(receive):
    found, reply = request(
        receive(model()).url, "/v1/weights/verify", {}, **{"X-Weightsync-Digest": "0"}
    )
    assert found == 400 and "damaged" in reply["error"]["message"]


def test_shared_memory_is_private_to_the_user(receive, publish_to):
    publish_to(model(), receive(model()), transport="shm").publish(1).wait()
    assert {each.st_mode & 0o777 for each in shared_files().values()} == {0o600}


@pytest.mark.skipif(os.geteuid() != 0, reason="it starts an engine as another user")
def test_another_users_engine_gets_no_shared_memory():
    with socket.create_server(("127.0.0.1", 0)) as held:
        address = f"127.0.0.1:{held.getsockname()[1]}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "user": 65534}
    with PROGRAM.open("rb") as program:  # whose folder that user may not enter
        command = [f"/proc/self/fd/{program.fileno()}", "engine", "flip", address, "0"]
        with subprocess.Popen(command, pass_fds=[program.fileno()], **pipes) as engine:
            assert engine.stdout.readline() == "ready\n"
            tensors = {f"t{i}": torch.zeros(128 << 10) for i in range(3)}
            with pytest.raises(weightsync.EngineError, match="different users"):
                weightsync.Publisher(tensors, engines=address, transport="shm")
            weightsync.Publisher(tensors, engines=address).close()


def test_an_index_cannot_name_a_file_outside_its_folder(receive, tmp_path):
    safetensors.torch.save_file(model(1).state_dict(), tmp_path / "outside.safetensors")
    (folder := tmp_path / "inner").mkdir()
    receiver = receive(model())
    for name in ("../outside.safetensors", str(tmp_path / "outside.safetensors")):
        index = {"weight_map": dict.fromkeys(model().state_dict(), name)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        assert outside.run("push", folder, receiver.url).returncode == 1
    assert receiver.version is None


def test_a_body_past_the_limit_is_refused_before_it_comes(receive):
    with connection_to(receive(model())) as caller:
        caller.settimeout(4)  # less than a silence may last
        caller.sendall(b"POST /v1/weights/open HTTP/1.1\r\nContent-Length: 134217729\r\n\r\n")
        assert caller.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("depth,status", [(64, 200), (65, 400)])
def test_nesting_has_a_limit(receive, depth, status):
    body = b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"
    assert request(receive(model()).url, "/v1/weights/verify", body)[0] == status


def test_the_count_of_tensors_has_a_limit(receive):
    url = receive(lambda weights: None).url
    offered = [{"names": ["w"], "shape": [], "dtype": "F32"}] * 500_001
    body = {"protocol": 1, "slots_hash": request(url, "/v1/weights/slots")[1]["hash"]}
    reply = request(
        url, "/v1/weights/open", body | {"senders": 1, "leaders": [], "offered": offered}
    )
    assert "may have 500000 tensors" in reply[1]["error"]["message"]


def test_idle_connections_are_ended_and_keep_no_update_out(receive, publish_to, stack):
    receiver = receive(engine := model())
    idle = [stack.enter_context(connection_to(receiver)) for _ in range(300)]
    found, reply = request(receiver.url, "/v1/completions", {})
    assert found == 503 and "more than 256 connections" in reply["error"]["message"]
    publish_to(model(1), receiver).publish(1).wait()
    assert value_of(engine) == 1
    dripping = stack.enter_context(connection_to(receiver))
    dripping.sendall(b"GET /health HTTP/1.1\r\n")
    dripping.settimeout(0.5)
    with contextlib.suppress(ConnectionError):
        for _ in range(60):
            dripping.sendall(b"A: b\r\n")
            with contextlib.suppress(TimeoutError):
                if not dripping.recv(1000):
                    break
        else:
            pytest.fail("a head may take for ever")
    assert all(each.recv(1) == b"" for each in idle)
    assert request(receiver.url, "/v1/completions", {})[0] == 404


@pytest.fixture
def authority(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("WEIGHTSYNC_CA_FILE", str(tmp_path / "ca.pem"))

    def issue(host, by=authority):
        issued, paths = by.issue_cert(host), [tmp_path / "chain.pem", tmp_path / "key é.pem"]
        for path, text in zip(
            paths, (issued.cert_chain_pems[0], issued.private_key_pem), strict=True
        ):
            path.write_bytes(text.bytes())
        return {"certificate": paths[0], "private_key": paths[1]}

    return issue


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_control_goes_over_https(receive, publish_to, authority, host):
    receiver = receive(engine := model(), listen=f"{host}:0", token="t", **authority(host))
    assert receiver.url.startswith(f"https://{host}:")
    publish_to(model(1), receiver, token="t", transport="tcp").publish(1).wait()
    assert (
        value_of(engine) == 1
        and "step 1" in outside.run("status", receiver.url, "--token=t").stdout
    )
    context = ssl.create_default_context(cafile=os.environ["WEIGHTSYNC_CA_FILE"])
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    with opener.open(f"{receiver.url}/ready", timeout=30) as reply:
        assert reply.status == 200


def test_a_certificate_must_be_trusted_and_for_the_host(receive, publish_to, authority):
    for host, by in (("127.0.0.1", [trustme.CA()]), ("another.example", [])):
        with pytest.raises(weightsync.EngineError, match="certificate is not trusted"):
            publish_to(model(), receive(model(), **authority(host, *by)))


def test_the_wrong_scheme_and_a_wrong_key_are_named(receive, authority, tmp_path):
    secure, plain = receive(model(), **authority("127.0.0.1")).url, receive(model()).url
    assert (
        "Should its URL be https?" in outside.run("status", secure.replace("https", "http")).stdout
    )
    assert (
        "Is its URL http?"
        in outside.run("status", plain.replace("http", "https"), "--timeout=20").stdout
    )
    with pytest.raises(weightsync.Error, match="cannot use the certificate"):
        receive(model(), certificate=tmp_path / "chain.pem", private_key=tmp_path / "ca.pem")
    with pytest.raises(weightsync.Error, match="needs a certificate"):
        receive(model(), listen="https://127.0.0.1:0")


@pytest.mark.parametrize(
    "answer,cause",
    [
        ({"protocol": 2}, "it speaks protocol 2, and this side 1"),
        ({"protocol": 1}, "slots"),
        ({"hello": "world"}, "Is this the right address"),
    ],
)
def test_another_protocol_or_service_says_so(answer, cause):
    class StandIn(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with (
        http.server.HTTPServer(("127.0.0.1", 0), StandIn) as server,
        contextlib.ExitStack() as stack,
    ):
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        with pytest.raises(weightsync.EngineError, match=cause):
            weightsync.Publisher(model(), engines=f"127.0.0.1:{server.server_port}", timeout=1e6)


def test_fields_that_a_later_release_may_add_are_ignored(receive):
    assert request(receive(model()).url, "/v1/weights/verify", {"more": [1]})[0] == 200
