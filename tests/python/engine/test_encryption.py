"""With a certificate, the weights are encrypted as well as the control calls."""

import concurrent.futures
import os
import secrets
import socket
import ssl
import urllib.request

import pytest
import torch
import trustme

import outside
import weightsync
from plain import model, send, value_of
from tap import TAP, Tap

WEIGHT = 1234.5
IN_THE_CLEAR = torch.full((8,), WEIGHT).numpy().tobytes()


@pytest.fixture
def authority(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("WEIGHTSYNC_CA_FILE", str(tmp_path / "ca.pem"))

    def issue(*hosts, by=authority, **options):
        issued = by.issue_cert(*hosts, **options)
        paths = [tmp_path / "chain.pem", tmp_path / "key é.pem"]
        for path, text in zip(
            paths, (issued.cert_chain_pems[0], issued.private_key_pem), strict=True
        ):
            path.write_bytes(text.bytes())
        return {"certificate": paths[0], "private_key": paths[1]}

    return issue


@pytest.fixture
def tap(stack):
    return Tap(stack)


@pytest.fixture(params=[True, False], ids=["certificate", "none"])
def access(request, authority):
    """With no certificate, a test shows that the tap does see what it looks for."""
    return authority("127.0.0.1", TAP) if request.param else {}


def assert_hidden_if(access, tap):
    assert sum(map(len, tap.streams)) > 200_000
    assert tap.has_seen(IN_THE_CLEAR) != bool(access)
    # A key would come first. TLS begins with a record of its handshake.
    assert all(stream[0] == 0x16 for stream in tap.streams if stream) == bool(access)


@pytest.mark.parametrize("through", ["engine", "relay"])
def test_a_published_version_is_encrypted(receive, stack, tap, access, through):
    engine, trainer, port = model(), model(), outside.free_port()
    if through == "engine":
        first = receive(engine, data_port=port, **access)
    else:
        flags = [f"--{name.replace('_', '-')}={path}" for name, path in access.items()]
        relay = outside.relaying(receive(engine).url, f"--data-port={port}", *flags)
        first = stack.enter_context(relay)
    with weightsync.Publisher(trainer, engines=tap.url_of(first, port), transport="tcp") as sender:
        send(sender, trainer, 1).wait()
        trainer[0].weight.fill_(WEIGHT)
        sender.publish(2).wait()
    assert torch.equal(engine[0].weight, trainer[0].weight)
    assert_hidden_if(access, tap)


def test_a_version_that_a_replica_passes_on_is_encrypted(receive, tap, access):
    engines, trainer, port = [model(), model()], model(WEIGHT), outside.free_port()
    urls = [receive(engines[0], **access).url]
    urls.append(tap.url_of(receive(engines[1], data_port=port, **access), port))
    with weightsync.Publisher(trainer, engines=urls, transport="tcp", fan_out=True) as sender:
        assert sender.publish(1).wait().engines[1].source == urls[0]
    assert value_of(engines[1]) == WEIGHT
    assert_hidden_if(access, tap)


def test_every_worker_encrypts(receive, tap, access):
    name, port = secrets.token_hex(), outside.free_port(2)
    halves = [torch.zeros(200, 200) for _ in range(2)]

    def start(rank):
        slot = weightsync.Slot("w", halves[rank], shape=(400, 200), offsets=(200 * rank, 0))
        workers = weightsync.Workers(rank, 2, name=name)
        return receive([slot], workers=workers, data_port=port, **access)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(start, (0, 1))
    url, trainer = tap.url_of(first, port, port + 1), {"w": torch.full((400, 200), WEIGHT)}
    with weightsync.Publisher(trainer, engines=url, transport="tcp") as publisher:
        publisher.publish(1).wait()
    assert torch.equal(torch.cat(halves), trainer["w"])
    assert_hidden_if(access, tap)


def test_a_worker_cannot_go_without_the_certificate(receive, authority):
    name, access = secrets.token_hex(), [authority("127.0.0.1"), {}]

    def start(rank):
        with pytest.raises(weightsync.Error, match=r"worker 1 has listen=.http:.*https:"):
            receive(model(), workers=weightsync.Workers(rank, 2, name=name), **access[rank])

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(start, (0, 1)))


def test_a_peer_lends_its_weights_encrypted(receive, publish_to, tap, access):
    peer = receive(model(), data_port=(port := outside.free_port()), **access)
    publish_to(model(WEIGHT), peer).publish(1).wait()
    url = tap.url_of(peer, port)
    assert outside.run("push", url, receive(engine := model()).url).returncode == 0
    assert value_of(engine) == WEIGHT
    assert outside.verdicts(outside.doctor(url)[1], "control", "tcp") == ["works"] * 2
    assert_hidden_if(access, tap)


def test_deltas_arrive_encrypted(receive, publish_to, authority):
    engine, trainer = (model(1, torch.bfloat16) for _ in range(2))
    publisher = publish_to(
        trainer, receive(engine, **authority("127.0.0.1")), transport="tcp", delta=True
    )
    whole = publisher.publish(1).wait().bytes_sent
    trainer[0].weight[::3, ::3] = 2
    assert publisher.publish(2).wait().bytes_sent < whole / 2
    assert torch.equal(engine[0].weight, trainer[0].weight)


def test_a_bit_that_flips_on_the_way_fails_the_version(receive, tap, authority):
    receiver = receive(engine := model(), data_port=(port := outside.free_port()), **authority(TAP))
    url, tap.damages = tap.url_of(receiver, port), True
    with weightsync.Publisher(model(1), engines=url, transport="tcp") as publisher:
        with pytest.raises(weightsync.EngineError, match="encrypted connection failed"):
            publisher.publish(1).wait()
        assert value_of(engine) == 0
        publisher.publish(2).wait()
    assert value_of(engine) == 1


@pytest.mark.parametrize("flaw", ["authority", "host"])
def test_a_data_port_with_another_certificate_gets_nothing(receive, tap, authority, flaw):
    receiver = receive(model(), data_port=(port := outside.free_port()), **authority(TAP))
    theirs = authority(TAP, by=trustme.CA()) if flaw == "authority" else authority("other.example")
    tap.forward(port, to=int(receive(model(), **theirs).url.rsplit(":")[-1]))
    with pytest.raises(weightsync.EngineError, match="tcp: its certificate is not trusted"):
        weightsync.Publisher(model(), engines=tap.url_of(receiver), transport="tcp")


def test_a_receiver_that_is_given_as_an_object_needs_no_authority(receive, authority):
    receiver = receive(engine := model(), **authority("engine.example", by=trustme.CA()))
    with weightsync.Publisher(model(1), engines=receiver, transport="tcp") as publisher:
        publisher.publish(1).wait()
    assert value_of(engine) == 1


def test_handshakes_that_stall_keep_no_trainer_out(receive, publish_to, authority, stack):
    receiver = receive(model(), data_port=(port := outside.free_port()), **authority("127.0.0.1"))
    for each in (port, int(receiver.url.rsplit(":")[-1])):
        for words in (b"", b"\x16\x03\x01\x02", b"0" * 32):
            stack.enter_context(socket.create_connection(("127.0.0.1", each))).sendall(words)
    publish_to(model(1), receiver, transport="tcp").publish(1).wait()


def test_an_address_may_be_in_the_common_name(receive, publish_to, authority):
    publish_to(
        model(),
        receive(model(), **authority("192.0.2.1", common_name="127.0.0.1")),
        transport="tcp",
    )


def test_the_file_of_authorities_is_read_again_when_it_changes(receive, publish_to, authority):
    other = trustme.CA()
    receiver = receive(model(), **authority("127.0.0.1", by=other))
    with pytest.raises(weightsync.EngineError, match="certificate is not trusted"):
        publish_to(model(), receiver)
    other.cert_pem.write_to_path(os.environ["WEIGHTSYNC_CA_FILE"], append=True)
    publish_to(model(), receiver)
    with open(os.environ["WEIGHTSYNC_CA_FILE"], "w"):
        pass
    assert "holds no certificates" in outside.run("status", receiver.url).stdout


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
    for host, by in (("127.0.0.1", {"by": trustme.CA()}), ("another.example", {})):
        with pytest.raises(weightsync.EngineError, match="certificate is not trusted"):
            publish_to(model(), receive(model(), **authority(host, **by)))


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
