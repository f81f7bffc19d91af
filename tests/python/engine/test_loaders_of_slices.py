"""Loaders that list the slices that they take."""

import concurrent.futures
import subprocess
import uuid

import pytest
import torch

import models
import outside
import weightsync
from reference import assert_same
from weightsync import Slot

HALF = torch.bfloat16


def like(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype, device="meta")


def slots_of(rank):
    return [
        Slot("norm", like(6)),
        Slot("rows", like(4, 6), shape=(8, 6), offsets=(4 * rank, 0)),
        Slot("columns", like(8, 3), shape=(8, 6), offsets=(0, 3 * rank)),
    ]


def trainer():
    return {"columns": torch.randn(8, 6), "rows": torch.randn(8, 6), "norm": torch.randn(6)}


@pytest.mark.parametrize("options", [{}, {"delta": True}, {"snapshot": False}], ids=str)
def test_each_worker_gets_its_slices_in_the_order_of_its_slots(
    options, transport, receive, publish_to
):
    model, taken, name = trainer(), [None, None], uuid.uuid4().hex

    def start(rank):
        def load_weights(weights):
            taken[rank] = [(name, tensor.clone()) for name, tensor in weights]

        workers = weightsync.Workers(rank, 2, name=name)
        return receive(load_weights, slots=slots_of(rank), workers=workers)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        receiver, _ = pool.map(start, range(2))
    publisher = publish_to(model, receiver, transport=transport, **options)
    explanation = publisher.explain()
    assert explanation.staging == {receiver.url: (("host", 2 * (6 + 24 + 24)),) * 2}
    assert "Each worker stages up to 0.1 kB in host memory." in str(explanation)
    for step in range(3):
        model["columns"][step, 2 * step] += 1
        publisher.publish(step).wait()
        for rank, own in enumerate(taken):
            expected = (
                model["norm"],
                model["rows"].chunk(2)[rank],
                model["columns"].chunk(2, 1)[rank],
            )
            assert [name for name, _ in own] == ["norm", "rows", "columns"]
            for (_, found), tensor in zip(own, expected, strict=True):
                assert torch.equal(found, tensor.to(HALF))


def test_in_the_trainers_process_it_gets_slices_too_and_its_slots_are_not_written(receive):
    model, taken, own = {"w": torch.randn(4, 6)}, [], torch.zeros(2, 6, dtype=HALF)
    slots = (Slot("w", own, shape=(4, 6), offsets=(at, 0)) for at in (2, 0))
    receiver = receive(
        lambda weights: taken.extend(weights), slots=slots, device="cpu", listen=None
    )
    with weightsync.Publisher(model, engines=receiver) as publisher:
        publisher.publish(1).wait()
        assert torch.equal(torch.cat([taken[1][1], taken[0][1]]), model["w"].to(HALF))
    assert not own.any()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_slots_that_share_a_tensor_are_tied(device, receive, publish_to, tmp_path):
    with torch.device(device):
        state = models.llama(1).state_dict()
    taken, trainer = {}, models.llama()
    receiver = receive(taken.update, slots=[Slot(name, each) for name, each in state.items()])
    trainer.save_pretrained(tmp_path)
    subprocess.run([outside.COMMAND, "push", tmp_path, receiver.url], check=True, timeout=120)
    assert list(taken) == list(state)
    assert_same(taken, trainer)
    untied = {name: torch.rand_like(each) for name, each in trainer.state_dict().items()}
    with pytest.raises(weightsync.Mismatch, match="ties"):
        publish_to(untied, receiver).publish(1).wait()


def test_a_trainer_with_other_tensors_is_refused_before_the_loader_runs(receive, publish_to):
    receiver = receive(pytest.fail, slots=[Slot("norm", like(7))])
    with pytest.raises(weightsync.Mismatch, match="norm"):
        publish_to({"norm": torch.zeros(6)}, receiver)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"slots": []}, "one or more weightsync.Slots"),
        ({"slots": {"w": like(1)}}, "one or more weightsync.Slots"),
        ({"slots": slots_of(0)}, "rows"),
        ({"slots": slots_of(0)[:1], "skip": "x"}, "rename and skip do not apply"),
        ({"slots": [Slot("w", like(1, dtype=torch.complex128))]}, "w has the dtype"),
        ({"device": "gpu"}, "must be 'cpu' or a GPU"),
        ({"device": "meta"}, "must be 'cpu' or a GPU"),
        ({"device": True}, "must be 'cpu' or a GPU"),
        ({"device": "cuda:99"}, "device is cuda:99, but torch sees"),
    ],
)
def test_bad_slots_and_devices_are_refused(options, text, receive):
    with pytest.raises(weightsync.Error, match=text):
        receive(list, **options)


def test_a_model_takes_neither_option(receive):
    with pytest.raises(weightsync.Error, match="for a load_weights function only"):
        receive({"w": torch.zeros(1)}, device="cpu")
