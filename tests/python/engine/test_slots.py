"""Slots that the user places, in one process."""

import concurrent.futures
import contextlib

import pytest
import torch

import outside
import weightsync
from weightsync import Slot

TRAINER = {name: torch.randn(rows, 6) for name, rows in (("q", 8), ("k", 2), ("v", 2))}


def test_parts_of_a_fused_tensor_are_filled_in_place(receive, publish_to, transport):
    for swap in ("copy", "in_place"):
        for dim in (0, 1):
            fused = torch.zeros(12, 6).movedim(0, dim).contiguous().half()
            parts = fused.movedim(dim, 0).split([8, 2, 2])
            receiver = receive(list(map(Slot, "qkv", parts)), swap=swap)
            publish_to(TRAINER, receiver, transport=transport).publish(1).wait()
            assert torch.equal(fused.movedim(dim, 0), torch.cat([*TRAINER.values()]).half())


def test_one_tensor_may_lie_in_several_slots_and_tied_slots_travel_once(receive, publish_to):
    left, right = torch.zeros(8, 2), torch.zeros(8, 4)
    slots = [
        Slot(name, part, shape=(8, 6), offsets=(0, first))
        for name in ("embed", "head")
        for part, first in ((left, 0), (right, 2))
    ]
    tied = dict.fromkeys(("embed", "head"), TRAINER["q"])
    assert publish_to(tied, receive(slots)).publish(1).wait().bytes_sent == 8 * 6 * 4
    assert torch.equal(torch.cat([left, right], 1), TRAINER["q"])


def test_a_slot_follows_a_parameter_whose_memory_was_replaced(receive, publish_to):
    parameter = torch.nn.Parameter(torch.zeros(8, 6))
    publisher = publish_to({"q": TRAINER["q"]}, receive([Slot("q", parameter)]))
    parameter.data = torch.zeros(8, 6)
    publisher.publish(1).wait()
    assert torch.equal(parameter, TRAINER["q"])


def rows(first, count, **changes):
    return Slot("w", torch.zeros(count, 6), **{"shape": (8, 6), "offsets": (first, 0)} | changes)


MEMORY = torch.zeros(8, 6)


@pytest.mark.parametrize(
    ("slots", "cause"),
    [
        ([rows(0, 5), rows(4, 4)], r"slots of w overlap: \[0:5, 0:6\] and \[4:8, 0:6\]"),
        ([rows(0, 3), rows(4, 4)], r"w \[8, 6\] leave a gap: none holds its element \[3, 0\]"),
        ([rows(0, 4), rows(4, 5)], r"slot \[4:9, 0:6\] falls outside w \[8, 6\]"),
        ([rows(-1, 8)], "falls outside w"),
        ([rows(2**63 - 1, 8)], "falls outside w"),
        ([rows(0, 8, offsets=[0])], "w .* needs one of each for each dimension"),
        ([rows(0, 8, shape=[-8, 6])], "w: .* not a possible shape"),
        ([rows(0, 4), rows(4, 4, shape=(9, 6))], r"w is F32 \[8, 6\] in one slot but F32 \[9, 6\]"),
        ([Slot("a", MEMORY[:5]), Slot("b", MEMORY[4:])], "a and b overlap in memory"),
        ([Slot("a", MEMORY[:, :4]), Slot("b", MEMORY[:, 3:])], "a and b overlap in memory"),
        ([Slot("a", MEMORY.as_strided((3, 3), (2, 1)))], "of a do not keep its elements"),
        ([Slot("", MEMORY)], "name must have 1 to"),
        ([], "has no tensors"),
        ([MEMORY], "only Slots"),
    ],
)
def test_bad_slots_are_refused_at_construction(slots, cause):
    with pytest.raises(weightsync.Error, match=cause):
        weightsync.Receiver(slots, listen=None)


@pytest.mark.parametrize("field", ["shape", "offsets"])
@pytest.mark.parametrize("value", [3, [1.5, 0], "86", [2**63, 0]])
def test_a_slots_numbers_must_be_whole(field, value):
    with pytest.raises(weightsync.Error, match=f"the {field} of w must be a list"):
        rows(0, 8, **{field: value})


def test_slots_cannot_be_flipped():
    with pytest.raises(weightsync.Error, match="a flip cannot move slots"):
        weightsync.Receiver([rows(0, 8)], listen=None, swap="flip")


def zeros():
    return {name: torch.zeros_like(tensor) for name, tensor in TRAINER.items()}


def test_with_manual_commit_the_weights_change_only_within_commit(receive, publish_to, swap):
    engine, seen = zeros(), []
    receiver = receive(engine, manual_commit=True, swap=swap, on_commit=seen.append)
    assert not receiver.staged and not receiver.commit()
    update = publish_to(TRAINER, receiver).publish(7)
    outside.until(lambda: receiver.staged)
    with pytest.raises(TimeoutError):
        update.wait(timeout=0.05)
    assert receiver.version is None and not engine["q"].any()
    assert receiver.commit()
    assert (receiver.version, seen, receiver.staged) == (7, [7], False)
    assert torch.equal(engine["q"], TRAINER["q"])
    assert update.wait().version_id == receiver.version_id
    assert not receiver.commit()


def test_an_engine_that_never_commits_is_told_apart_from_one_that_pins(receive, publish_to):
    receiver = receive(zeros(), manual_commit=True, swap_timeout=0.05)
    with pytest.raises(weightsync.EngineError, match=r"waiting for the engine to call commit\(\)"):
        publish_to(TRAINER, receiver).publish(1).wait()
    assert not receiver.staged and not receiver.commit()
    with pytest.raises(weightsync.Error, match="no pins"), receiver.pin():
        pass
    with pytest.raises(weightsync.Error, match="needs the option manual_commit"):
        receive(zeros()).commit()


def test_commit_raises_until_a_version_repairs_a_failed_update_in_place(receive, publish_to):
    receiver = receive(zeros(), manual_commit=True, swap="in_place")
    stubborn = receive(zeros(), manual_commit=True, swap="in_place", swap_timeout=0.5)
    update = publish_to(TRAINER, receiver, stubborn).publish(1)
    outside.until(lambda: receiver.staged)
    with pytest.raises(weightsync.EngineError, match="not whole"):
        receiver.commit()
    with pytest.raises(weightsync.EngineError, match="gave up"):
        update.wait()
    assert receiver.staged
    repair = publish_to(TRAINER, receiver).publish(2)
    with pytest.raises(TimeoutError):
        repair.wait(timeout=0.05)

    def is_repaired():
        with contextlib.suppress(weightsync.EngineError):
            return receiver.commit()

    outside.until(is_repaired)
    assert repair.wait().version_id == receiver.version_id


def test_closing_ends_a_swap_that_waits_for_commit(receive, publish_to):
    receiver = receive(zeros(), manual_commit=True)
    update = publish_to(TRAINER, receiver).publish(1)
    outside.until(lambda: receiver.staged)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(receiver.close).result(20)
    with pytest.raises(weightsync.EngineError, match="closed"):
        update.wait()
    assert not receiver.commit()
