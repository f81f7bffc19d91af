"""The receiver's routes."""

import re

import pytest
import torch

import weightsync
from outside import request

MODEL = {"w": torch.ones(3)}


def test_the_status_follows_the_versions(receive, publish_to):
    receiver = receive({"w": torch.zeros(3)})
    assert request(receiver.url, "/health")[0] == request(receiver.url, "/ready")[0] == 200
    assert request(receiver.url, "/v1/weights")[1]["version"] is None
    report = publish_to(MODEL, receiver).publish(12).wait()
    expected = {"version": 12, "version_id": report.version_id, "state": "serving", "swap": "copy"}
    assert expected.items() <= request(receiver.url, "/v1/weights")[1].items()


@pytest.mark.parametrize(
    "path,body,status,cause",
    [
        ("/nowhere", None, 404, "no route GET /nowhere"),
        ("/%ff%0d%0a", None, 404, "no route|not understood"),
        ("/v1/weights/commit", None, 405, "must be POST"),
        ("/v1/weights/stage", b"{", 400, "request"),
        ("/v1/weights/stage", b"[]", 400, "JSON object"),
        ("/v1/weights/stage", b"[" * 100_000, 400, "nest"),
        ("/v1/weights/stage", {}, 409, "malformed.*update"),
        ("/v1/weights/open", {"protocol": 99}, 409, "protocol 2 only"),
        ("/v1/weights/attach", {"key": "mine", "incarnation": "a"}, 409, "no such session"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_call_gets_its_cause_and_disturbs_no_trainer(
    receive, publish_to, path, body, status, cause
):
    receiver = receive({"w": torch.zeros(3)})
    publisher = publish_to(MODEL, receiver)
    found, reply = request(receiver.url, path, body)
    assert found == status
    assert re.search(cause, reply["error"]["message"])
    publisher.publish(1).wait()


def test_a_port_in_use_is_refused(receive):
    url = receive(MODEL).url
    with pytest.raises(weightsync.Error, match=f"{url}: Address already in use"):
        weightsync.Receiver(MODEL, listen=url)
