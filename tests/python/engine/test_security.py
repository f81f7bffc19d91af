"""What a receiver refuses. Tokens, users, limits and encryption have files of their own."""

import contextlib
import http.server
import json
import os
import socket
import subprocess
import threading

import pytest
import safetensors.torch
import torch

import outside
import weightsync
from outside import request
from peers import PROGRAM
from plain import model, shared_files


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
        receive(model()).url, "/v1/weights/verify", {}, **{"X-Weightsync-Body-Digest": "0"}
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
    body = {"protocol": 2, "slots_hash": request(url, "/v1/weights/slots")[1]["hash"]}
    credentials = dict.fromkeys(("incarnation", "run_id", "rollback", "sender"), "")
    credentials |= {"started": 0, "kind": "trainer", "force": False, "watches": False}
    body |= {"credentials": credentials | {"order": None}, "transport": "tcp", "senders": 1}
    body |= {"near_senders": [], "own_host": ""}
    reply = request(url, "/v1/weights/open", body | {"leaders": [], "kept": [], "offered": offered})
    assert "may have 500000 tensors" in reply[1]["error"]["message"]


@pytest.mark.parametrize(
    "answer,cause",
    [
        ({"protocol": 3}, "it speaks protocol 3, and this side 2"),
        ({"protocol": 2}, "slots"),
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
