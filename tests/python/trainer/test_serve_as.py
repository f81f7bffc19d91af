"""What `serve_as` refuses. tests/engines has it on a real vLLM."""

import pytest

import models
import weightsync


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"serve_as": " "}, "must be a name"),
        ({"serve_as": "a\nb"}, "must be a name"),
        ({"serve_as": 7}, "must be a name"),
        ({"merge": True}, "Give merge=False too"),
        ({"in_flight": "keep"}, "cannot move to the new version"),
        ({}, "not a vLLM or SGLang with the plugin"),
    ],
)
def test_it_is_refused_where_it_could_not_work(options, why, receive):
    url = receive(models.with_lora(models.llama(1))).url
    options = {"serve_as": "tenant", "merge": False} | options
    with pytest.raises(weightsync.Error, match=why):
        weightsync.Publisher(models.with_lora(models.llama()), engines=url, **options)


def test_a_receiver_in_the_trainers_process_is_refused(receive):
    engine = receive(models.with_lora(models.llama(1)))
    with pytest.raises(weightsync.Error, match="needs the URL of a vLLM"):
        weightsync.Publisher(
            models.with_lora(models.llama()), engines=engine, merge=False, serve_as="tenant"
        )
