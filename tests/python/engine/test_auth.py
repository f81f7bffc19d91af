"""Who may reach a receiver."""

import contextlib
import socket

import pytest
import safetensors.torch
import torch

import weightsync
from outside import free_port, request, run

TOKEN = "s3cr3t-Token_/+="
WRONG = "s3cr3t-Token_/+?"


@pytest.fixture(autouse=True)
def no_token_from_outside(monkeypatch):
    monkeypatch.delenv("WEIGHTSYNC_TOKEN", raising=False)


def ones():
    return {"w": torch.ones(3)}


def zeros():
    return {"w": torch.zeros(3)}


@pytest.mark.parametrize(
    "given,cause",
    [(None, "needs a token"), *((t, "not the engine's") for t in (WRONG, TOKEN[:-1], TOKEN * 2))],
)
def test_a_wrong_or_missing_token_changes_nothing(receive, publish_to, given, cause):
    engine = zeros()
    receiver = receive(engine, token=TOKEN)
    holder = publish_to(ones(), receiver, token=TOKEN)
    with pytest.raises(weightsync.EngineError, match=cause) as caught:
        weightsync.Publisher(ones(), engines=receiver.url, token=given)
    assert "s3cr3t" not in str(caught.value) and not engine["w"].any()
    holder.publish(1).wait()
    assert engine["w"].all()


def test_only_the_health_routes_answer_without_it(receive):
    url = receive(zeros(), token=TOKEN).url
    assert request(url, "/health")[0] == request(url, "/ready")[0] == 200
    for path in ("", "/", "/slots"):
        assert request(url, f"/v1/weights{path}")[0] == 401
    for call in ("open", "attach", "receive", "stage", "commit", "abort", "verify"):
        assert request(url, f"/v1/weights/{call}", {})[0] == 401
    for header, status in [
        (f"Bearer {TOKEN}", 200),
        (f"bearer  {TOKEN}", 200),
        (TOKEN, 401),
        (f"Basic {TOKEN}", 401),
        (f"Bearer {TOKEN.lower()}", 401),
        ("Bearer", 401),
    ]:
        assert request(url, "/v1/weights", Authorization=header)[0] == status


@pytest.mark.parametrize("as_saved", [TOKEN, f"{TOKEN}\n", f"\ufeff{TOKEN}\r\n"])
def test_the_environment_sets_it_for_both_sides(receive, publish_to, monkeypatch, as_saved):
    given = receive(zeros(), token=TOKEN)
    monkeypatch.setenv("WEIGHTSYNC_TOKEN", as_saved)
    inherited = receive(zeros())
    assert request(inherited.url, "/v1/weights")[0] == 401
    assert len(publish_to(ones(), given, inherited).publish(1).wait().engines) == 2


@pytest.mark.parametrize(
    "token", ["s3cr3t\r\nHost: x", "s3cr3t word", "s3cr3t%41", "s3cr3té", "s3cr3t" * 171, b"s3cr3t"]
)
def test_a_token_that_a_header_cannot_carry_is_refused_and_not_shown(token):
    for side in (weightsync.Publisher, weightsync.Receiver):
        with pytest.raises(weightsync.Error, match="the token must") as caught:
            side(ones(), token=token)
        assert "s3cr3t" not in str(caught.value)


def test_an_empty_token_does_not_open_a_guarded_engine(receive, monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_TOKEN", TOKEN)
    assert request(receive(zeros(), token="").url, "/v1/weights")[0] == 401


@pytest.mark.parametrize(
    "words",
    [
        "--token {} status host:1",
        "--token={} status host:1",
        "status --tokn={} host:1",
        "verify a b --tokn {}",
        "demo --token {}",
        "serve model --tok={}",
    ],
)
def test_a_token_in_the_wrong_place_is_not_shown(words):
    done = run(*words.format(TOKEN).split())
    assert done.returncode == 2 and done.stderr and "s3cr3t" not in done.stdout + done.stderr


@pytest.mark.parametrize("header,status", [(f"Bearer {TOKEN}", 413), ("", 401)])
def test_a_body_with_no_end_is_cut_off(receive, header, status):
    port = int(receive(zeros(), token=TOKEN).url.rsplit(":")[-1])
    head = f"Authorization: {header}\r\nTransfer-Encoding: chunked\r\n\r\n"
    with socket.create_connection(("127.0.0.1", port), timeout=30) as caller:
        caller.sendall(f"POST /v1/weights/open HTTP/1.1\r\n{head}".encode())
        with pytest.raises(ConnectionError):
            for _ in range(200):
                caller.sendall(b"100000\r\n" + bytes(1 << 20) + b"\r\n")
        assert caller.recv(12) == b"HTTP/1.1 %d" % status


def test_the_longest_token_works(receive, publish_to):
    token = "x" * 1024
    publish_to(ones(), receive(zeros(), token=token), token=token).publish(1).wait()


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]"])
@pytest.mark.parametrize("token", [None, "", " \n"])
def test_listening_beyond_loopback_needs_one(host, token):
    with pytest.raises(weightsync.Error, match="with no token"):
        weightsync.Receiver(zeros(), listen=f"{host}:0", token=token)


def test_only_true_makes_it_insecure():
    with pytest.raises(weightsync.Error, match="True or False"):
        weightsync.Receiver(zeros(), listen="0.0.0.0:0", insecure="false")


@pytest.mark.parametrize("options", [{"token": TOKEN}, {"insecure": True}])
def test_an_open_receiver_is_reached_by_a_host_name(receive, options):
    engine = zeros()
    port = receive(engine, listen="0.0.0.0:0", **options).url.rsplit(":")[-1]
    with weightsync.Publisher(
        ones(), engines=f"localhost:{port}", token=options.get("token"), transport="tcp"
    ) as publisher:
        publisher.publish(1).wait()
    assert engine["w"].all()


def test_a_fixed_data_port_serves_each_session_whatever_strangers_do(receive, publish_to, stack):
    engine, port = zeros(), free_port()
    receiver = receive(engine, token=TOKEN, data_port=port)
    strangers = []
    for words in [b"", b"0" * 5, b"0" * 32, b"GET / HTTP/1.1\r\n\r\n" * 9] * 75:
        strangers.append(stack.enter_context(socket.create_connection(("127.0.0.1", port))))
        strangers[-1].sendall(words)
    for step in (1, 2):
        trainer = {"w": torch.full((3,), float(step))}
        publish_to(trainer, receiver, token=TOKEN, transport="tcp", timeout=5).publish(step).wait()
        assert torch.equal(engine["w"], trainer["w"])
    for stranger in strangers:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            assert stranger.recv(1, socket.MSG_DONTWAIT) == b""

    with pytest.raises(weightsync.Error, match=f"port {port}: Address already in use"):
        receive(zeros(), data_port=port)
    receiver.close()
    again = receive(zeros(), data_port=port)
    publish_to(ones(), again, transport="tcp").publish(3).wait()


@pytest.mark.parametrize("port", [-1, 65536, "8002", True])
def test_an_impossible_data_port_is_refused(port):
    with pytest.raises(weightsync.Error, match="data_port must"):
        weightsync.Receiver(zeros(), data_port=port)


def test_the_commands_take_it_from_a_flag_or_the_environment(receive, monkeypatch, tmp_path):
    safetensors.torch.save_file(ones(), tmp_path / "model.safetensors")
    url = receive(zeros(), token=TOKEN).url
    for command in (["push", tmp_path, url], ["status", url], ["verify", tmp_path, url]):
        monkeypatch.setenv("WEIGHTSYNC_TOKEN", WRONG)
        refused = run(*command)
        said = refused.stdout + refused.stderr
        assert refused.returncode == 1 and "not the engine's" in said and "s3cr3t" not in said
        assert run(*command, "--token", TOKEN).returncode == 0
        monkeypatch.setenv("WEIGHTSYNC_TOKEN", TOKEN)
        assert run(*command).returncode == 0
