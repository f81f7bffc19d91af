"""Every byte of a request counts toward a limit, and slow clients keep nobody out."""

import concurrent.futures
import contextlib
import gzip
import itertools
import json
import os
import resource
import secrets
import socket
import threading

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import outside
import weightsync
from outside import request
from plain import model, value_of

CALL = b"POST /v1/weights/verify HTTP/1.1\r\nContent-Type: application/json\r\n"
CHUNKED = CALL + b"Transfer-Encoding: chunked\r\n\r\n"


def connect(port):
    if isinstance(port, str):
        port = int(port.rsplit(":")[-1])
    return socket.create_connection(("127.0.0.1", port), timeout=30)


def reply_on(caller):
    head, _, body = caller.makefile("rb").read().partition(b"\r\n\r\n")
    return int(head.split()[1]), body


def reply_to(url, *pieces):
    with connect(url) as caller:
        for piece in pieces:
            caller.sendall(piece)
        return reply_on(caller)


def listening_ports():
    """Those of this process."""
    own = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            own.add(os.readlink(f"/proc/self/fd/{number}"))
    with open("/proc/self/net/tcp") as table:
        rows = [line.split() for line in table]
    return {int(r[1][-4:], 16) for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in own}


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 4096:
        pytest.skip("it needs 4096 descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture(params=["receiver", "relay"])
def url(request, receive, stack):
    url = receive(model()).url
    return url if request.param == "receiver" else stack.enter_context(outside.relaying(url)).url


ENDLESS = {
    "request line": (b"GET /", b"a", 431),
    "header line": (b"GET /health HTTP/1.1\r\nA: ", b"a", 431),
    "headers": (b"GET /health HTTP/1.1\r\n", b"A: b\r\n", 431),
    "long headers": (b"GET /health HTTP/1.1\r\n", b"A: " + b"b" * 4000 + b"\r\n", 431),
    "ignored headers": (b"GET /health HTTP/1.1\r\n", b"Range: bytes=0-\r\n", 431),
    "lines with no CR": (b"GET /health HTTP/1.1\r\n", b"\n", 431),
    "chunk size line": (CHUNKED, b"0", 413),
    "chunk extension": (CHUNKED + b"1;", b"a", 413),
    "end of a chunk": (CHUNKED + b"1\r\n{", b" ", 413),
    "trailer": (CHUNKED + b"2\r\n{}\r\n0\r\nA: ", b"a", 413),
}


def test_no_part_of_a_request_may_go_on_without_end(url):
    for part, (start, filler, status) in ENDLESS.items():
        assert reply_to(url, start, filler * (100_000 // len(filler)))[0] == status, part
    assert request(url, "/health")[0] == 200


def test_chunk_size_lines_count_toward_the_size_of_a_body(receive):
    chunk = b"1;" + b"a" * 30_000 + b"\r\n \r\n"
    status, reply = reply_to(receive(model()).url, CHUNKED, chunk * 600)
    assert status == 413 and b"larger than 16 MiB" in reply


def test_a_client_that_goes_on_after_its_refusal_is_cut_off(receive):
    with connect(receive(model()).url) as caller, pytest.raises(ConnectionError):
        caller.sendall(CHUNKED)
        for _ in range(200):
            caller.sendall(b"0" * (1 << 20))


def test_a_workers_own_server_has_the_same_limits_and_needs_its_key(receive):
    before, name, data = listening_ports(), secrets.token_hex(), outside.free_port(2)

    def start(rank):
        return receive(model(), workers=weightsync.Workers(rank, 2, name=name), data_port=data)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(start, (0, 1))
    (port,) = listening_ports() - before - {int(first.url.rsplit(":")[-1]), data, data + 1}
    assert reply_to(port, b"GET /", b"a" * 100_000)[0] == 431
    assert reply_to(port, CHUNKED.replace(b"verify", b"hash"), b"0" * 100_000)[0] == 401


def test_a_valid_request_may_arrive_in_any_pieces(receive):
    url = receive(model()).url

    @hypothesis.settings(max_examples=40)
    @hypothesis.given(st.lists(st.integers(1, 40_000), max_size=6), st.lists(st.integers(0, 300)))
    def check(sizes, cuts):
        chunks = [b"{", *(b" " * size for size in sizes), b"}", b""]
        whole = CHUNKED + b"".join(b"%x\r\n%s\r\n" % (len(each), each) for each in chunks)
        ends = [0, *sorted(cuts), len(whole)]
        status, reply = reply_to(url, *(whole[a:b] for a, b in itertools.pairwise(ends)))
        assert status == 200 and json.loads(reply)["changed"] == []

    check()


def test_a_compressed_body_is_refused_unread(receive):
    body = gzip.compress(b"{}")
    head = CALL + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n" % len(body)
    status, reply = reply_to(receive(model()).url, head, body)
    assert status == 415 and b"must not be compressed" in reply


@pytest.mark.parametrize(
    "header", [b"rAnge: bytes=" + b"0-," * 2000 + b"0-", b"Accept-Encoding: br"]
)
def test_a_header_cannot_have_a_reply_copied_or_compressed(receive, header):
    asked = b"GET /health?a=b?c HTTP/1.1\r\n%s\r\n\r\n" % header
    status, reply = reply_to(receive(model()).url, asked)
    assert status == 200 and json.loads(reply)["alive"]


def test_json_is_measured_before_it_is_parsed(url):
    # None of these is valid, so parsing would answer 400.
    for text in (b"[" + b"{}," * 1_000_000, b"\n" * (15 << 20) + b"x"):
        status, reply = request(url, "/v1/weights/verify", text)
        assert status == 413 and "more JSON than any call" in reply["error"]["message"]


def test_the_limit_on_json_grows_with_the_model(receive, publish_to):
    tensors = {f"layers.{i}.weight": torch.ones(1) for i in range(10_000)}
    body = {"numbers": [0] * 400_000}
    assert request(receive(model()).url, "/v1/weights/verify", body)[0] == 413
    assert request(receive(tensors).url, "/v1/weights/verify", body)[0] == 200


def test_a_caller_with_a_wrong_token_hears_so_however_large_its_call(receive):
    url, body = receive(model(), token="t").url, b'"%s"' % (b" " * (20 << 20))
    assert request(url, "/v1/weights/stage", body)[0] == 401
    with pytest.raises(weightsync.EngineError, match="401"):
        weightsync._native.Vllm(url, "wrong").ask("/v1/weights/stage", body.decode(), 30)


@contextlib.contextmanager
def slow_clients(port, start, count=600):
    """Each has sent `start`, and then sends a byte every half second."""
    has_ended = threading.Event()

    def drip():
        while not has_ended.wait(0.5):
            for client in clients:
                with contextlib.suppress(OSError):
                    client.send(b"0")

    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(port)) for _ in range(count)]
        for client in clients:
            with contextlib.suppress(ConnectionError):
                client.sendall(start)
        (dripping := threading.Thread(target=drip)).start()
        stack.callback(dripping.join)
        stack.callback(has_ended.set)
        yield clients


def still_open(clients):
    def is_open(client):
        client.setblocking(False)
        try:
            client.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    return sum(map(is_open, clients))


@pytest.mark.parametrize(
    "start",
    [b"GET /", CALL + b"Content-Length: 9999\r\n\r\n", CHUNKED],
    ids=["head", "body", "size"],
)
def test_probes_and_updates_pass_600_slow_clients(many_descriptors, receive, publish_to, start):
    receiver = receive(engine := model(), data_port=(data_port := outside.free_port()))
    with slow_clients(receiver.url, start) as slow, slow_clients(data_port, b"") as idle:
        assert request(receiver.url, "/health")[0] == request(receiver.url, "/ready")[0] == 200
        with weightsync.Publisher(model(1), engines=receiver.url, transport="tcp") as publisher:
            publisher.publish(1).wait()
        assert value_of(engine) == 1
        # They were passed, and have not all timed out.
        assert 0 < still_open(slow) <= 512 and 0 < still_open(idle) <= 256


def test_closing_waits_for_no_slow_client(receive):
    tensors = {f"{i:01000}": torch.ones(1) for i in range(10_000)}  # a list of 10 MB
    receiver = receive(tensors)
    with (
        slow_clients(receiver.url, CHUNKED, 3) as sending,
        connect(receiver.url) as reading,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        reading.sendall(b"GET /v1/weights/slots HTTP/1.1\r\n\r\n")
        size = len(reading.recv(1))
        closing = pool.submit(receiver.close)
        while not concurrent.futures.wait([closing], 0.1).done:
            size += len(reading.recv(64 << 10))
        assert size + len(reading.makefile("rb").read()) < 10_000_000
        assert still_open(sending) == 0


def test_a_head_that_drips_is_ended(receive):
    url = receive(model()).url
    with slow_clients(url, b"GET /", 1) as (client,), contextlib.suppress(ConnectionError):
        assert client.recv(1) == b""


def test_both_sides_work_beyond_1024_descriptors(many_descriptors, receive, publish_to, stack):
    for _ in range(1100):
        stack.enter_context(open(os.devnull))  # noqa: SIM115
    publish_to(model(1), receive(engine := model()), transport="tcp").publish(1).wait()
    assert value_of(engine) == 1


def test_a_trainer_that_has_run_out_of_descriptors_says_so(receive):
    url = receive(model()).url
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    caller = weightsync._native.Vllm(url, "")
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, hard))
    try:
        with pytest.raises(weightsync.EngineError, match="run out of file descriptors"):
            caller.ask("/health", "null", 10)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 ", b"HTTP/1.1 200 OK\r\n" + CHUNKED[len(CALL) :]])
def test_an_answer_may_not_go_on_without_end_either(start):
    def answer():
        with server.accept()[0] as caller, contextlib.suppress(ConnectionError):
            caller.sendall(start)
            for _ in range(200):
                caller.sendall(b"0" * (1 << 20))

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        (answering := threading.Thread(target=answer)).start()
        shown = outside.run("status", f"127.0.0.1:{server.getsockname()[1]}").stdout
        answering.join()
    assert "its answer is too large" in shown
