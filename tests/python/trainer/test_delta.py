"""Versions that travel as what has changed, after real optimizer steps."""

import functools
import threading
import time

import peft
import pytest
import torch
import torch.distributed as dist

import models
import outside
import ranks
import weightsync
from reference import assert_same, cast, frozen, weights_of
from wrappings import fsdp1, fsdp2, gathered_into

HALF = torch.bfloat16
build = functools.partial(models.llama, hidden_size=64, intermediate_size=200, vocab_size=301)


class Run:
    def __init__(self, model=None, rate=1e-6):
        self.model, self.step = model or build(), 0
        trained = [each for each in self.model.parameters() if each.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, lr=rate)

    def train(self):
        self.step += 1
        models.loss_of(self.model, self.step).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def send(self, publisher):
        self.train()
        return publisher.publish(self.step).wait()

    def weights(self):
        return weights_of(self.model, HALF)


@pytest.fixture
def engine():
    return build(1).to(HALF)


def size_of(model):
    return sum(each.nbytes for each in model.parameters())


def test_a_step_travels_in_about_a_byte_for_each_change(
    receive, publish_to, engine, transport, swap
):
    run, receiver = Run(), receive(engine, swap=swap)
    publisher = publish_to(run.model, receiver, transport=transport, delta=True)
    assert run.send(publisher).bytes_sent == size_of(engine)
    total = size_of(engine)
    for _ in range(3):
        before = [each.detach().clone() for each in engine.parameters()]
        report = run.send(publisher)
        assert_same(engine, run.weights())
        pairs = zip(before, engine.parameters(), strict=True)
        changed = sum(int((old != new).sum()) for old, new in pairs)
        assert 500 < changed < report.bytes_sent * 2 < changed * 3
        assert not report.engines[0].notes
        total += report.bytes_sent
    assert outside.status(receiver.url)["totals"]["received_bytes"] == total
    assert publisher.publish(run.step).wait().bytes_sent == 0


@pytest.mark.parametrize(
    ("transport", "delta", "is_small"),
    [("tcp", "auto", True), ("shm", "auto", False), ("tcp", False, False)],
)
def test_the_option_and_the_transport_choose(
    receive, publish_to, engine, transport, delta, is_small
):
    run = Run()
    publisher = publish_to(run.model, receive(engine), transport=transport, delta=delta)
    run.send(publisher)
    assert (run.send(publisher).bytes_sent < size_of(engine)) == is_small
    assert_same(engine, run.weights())


def test_each_tensor_goes_its_own_way(receive, publish_to, engine, swap):
    run, receiver = Run(), receive(engine, swap=swap)
    publisher = publish_to(run.model, receiver, transport="tcp")
    run.send(publisher)
    previous, dense = run.weights(), run.model.model.layers[0].mlp.up_proj.weight
    dense.data.normal_()
    assert 2 * dense.numel() < run.send(publisher).bytes_sent < 3 * dense.numel()
    assert_same(engine, run.weights())
    assert receiver.rollback() == 1
    assert_same(engine, previous)


def test_a_drifted_tensor_alone_comes_in_full(receive, publish_to, engine, transport, swap):
    run = Run()
    publisher = publish_to(run.model, receive(engine, swap=swap), transport=transport, delta=True)
    run.send(publisher)
    drifted = engine.model.layers[1].mlp.gate_proj.weight
    drifted.data[3, 5] += 1
    report = run.send(publisher)
    assert_same(engine, run.weights())
    assert drifted.nbytes < report.bytes_sent < 2 * drifted.nbytes
    assert "1 of its tensors in full" in report.engines[0].notes[0]


def test_a_tied_weight_is_edited_in_both_of_an_engine_s_tensors(receive, publish_to, swap):
    run, untied = Run(), build(1, tie_word_embeddings=False).to(HALF)
    publisher = publish_to(run.model, receive(untied, swap=swap), transport="tcp", delta=True)
    run.send(publisher)
    assert run.send(publisher).bytes_sent < size_of(untied) / 20
    assert_same(untied, run.weights())
    untied.lm_head.weight.data[0, 0] = 7
    run.send(publisher)
    assert_same(untied, run.weights())


def test_an_adapter_alone_is_edited_and_rolled_back_beside_its_base(receive, publish_to):
    run, served = Run(models.with_lora(build(), r=16)), models.with_lora(build(), r=16).to(HALF)
    receiver = receive(served)
    publisher = publish_to(run.model, receiver, transport="tcp", delta=True, merge=False)
    full, previous = run.send(publisher).bytes_sent, frozen(served)
    assert 0 < run.send(publisher).bytes_sent < full / 20
    assert_same(served, cast(run.model.state_dict(), HALF))
    assert receiver.rollback() == 1
    assert_same(served, previous)


def test_engines_on_different_bases_each_get_what_they_need(receive, publish_to, engine):
    run, other = Run(), build(2).to(HALF)
    steady, rolled = receive(engine), receive(other, swap="in_place")
    publisher = publish_to(run.model, steady, rolled, transport="tcp", delta=True)
    run.send(publisher), run.send(publisher)
    rolled.rollback()
    first, second = run.send(publisher).engines
    assert first.bytes_sent < size_of(engine) / 20 < size_of(engine) / 2 < second.bytes_sent
    assert_same(engine, run.weights())
    assert_same(other, run.weights())


def test_in_place_a_delta_is_staged_while_the_old_version_is_served(receive, publish_to, engine):
    run, receiver = Run(), receive(engine, swap="in_place", swap_timeout=1)
    publisher = publish_to(run.model, receiver, transport="tcp", delta=True)
    run.send(publisher)
    previous = run.weights()
    with receiver.pin():
        run.train()
        update = publisher.publish(2)
        outside.until(lambda: outside.status(receiver.url)["staged"])
        with pytest.raises(weightsync.EngineError, match="serves step 1"):
            update.wait()
    with receiver.pin() as version:
        assert version == 1
        assert_same(engine, previous)


def test_a_refused_capture_is_no_base(receive, publish_to, engine):
    run = Run()
    publisher = publish_to(run.model, receive(engine), transport="tcp", delta=True)
    run.send(publisher)
    run.train()
    weight = run.model.model.norm.weight.data
    weight[0] = torch.nan
    with pytest.raises(weightsync.NonFinite):
        publisher.publish(2)
    weight[0] = 1
    assert not run.send(publisher).engines[0].notes
    assert_same(engine, run.weights())
    assert run.send(publisher).bytes_sent < size_of(engine) / 20


def test_a_checkpoint_beside_deltas_is_whole(receive, publish_to, engine, tmp_path):
    run = Run()
    publisher = publish_to(
        run.model, receive(engine), transport="tcp", delta=True, checkpoints=tmp_path
    )
    saves = []
    for step in range(1, 5):
        run.train()
        saves.append((publisher.publish(step, save=True), run.weights()))
    for update, expected in saves:
        assert_same(type(engine).from_pretrained(update.wait().checkpoint, dtype=HALF), expected)
    assert saves[-1][0].wait().bytes_sent < size_of(engine) / 20


def test_a_version_after_skipped_ones_is_still_a_delta(receive, publish_to, engine):
    run, receiver = Run(), receive(engine)
    publisher = publish_to(run.model, receiver, transport="tcp", delta=True, backlog="skip")
    run.send(publisher)
    updates = []
    with receiver.pin():
        for step in (2, 3, 4):
            run.train()
            updates.append(publisher.publish(step))
            outside.until(lambda: outside.status(receiver.url)["staged"])
    assert updates[1].wait().skipped
    assert updates[2].wait().bytes_sent < size_of(engine) / 10
    assert_same(engine, run.weights())


def test_merged_lora_leaves_out_what_is_frozen(receive, publish_to, engine):
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    run = Run(peft.get_peft_model(build(), lora), rate=1e-2)
    publisher = publish_to(run.model, receive(engine), transport="tcp")
    run.send(publisher)
    assert 0 < run.send(publisher).bytes_sent <= 2 * 2 * 64 * 64
    assert_same(engine, run.weights())


def test_a_loader_gets_whole_tensors_and_may_write_to_them(receive, publish_to, engine):
    scribbles = []

    def load_weights(weights):
        engine.load_state_dict(given := dict(weights))
        for tensor in given.values() if scribbles else ():
            tensor.zero_()

    run = Run()
    publisher = publish_to(run.model, receive(load_weights), transport="tcp", dtype=HALF)
    run.send(publisher)
    assert run.send(publisher).bytes_sent < size_of(engine) / 20
    scribbles.append(True)
    for step in range(3):
        if step == 2:
            publisher.release()
        report = run.send(publisher)
        assert_same(engine, run.weights())
    assert not report.engines[0].notes


def test_a_stalled_engine_does_not_keep_a_drifted_one_from_its_second_try(
    receive, publish_to, engine
):
    stalls = threading.Event()

    class Stalling(dict):
        def items(self):
            while stalls.is_set():
                time.sleep(0.01)
            return super().items()

    run, stalled = Run(), receive(Stalling(build(2).to(HALF).state_dict()))
    publisher = publish_to(
        run.model, stalled, receive(engine), transport="tcp", require=1, timeout=2
    )
    run.send(publisher)
    engine.model.norm.weight.data[0] = 7
    stalls.set()
    try:
        assert list(run.send(publisher).left_behind) == [stalled.url]
    finally:
        stalls.clear()
    assert_same(engine, run.weights())


def test_a_relay_takes_deltas(receive, publish_to, stack, engine):
    run, relay = Run(), stack.enter_context(outside.relaying(receive(engine).url))
    publisher = publish_to(run.model, relay, transport="tcp")
    run.send(publisher)
    for _ in range(3):
        assert run.send(publisher).bytes_sent < size_of(engine) / 20
        assert_same(engine, run.weights())


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"delta": "yes"}, "delta must be"), ({"delta": True, "snapshot": False}, "snapshot=True")],
)
def test_an_option_that_cannot_work_is_refused(options, cause):
    with pytest.raises(weightsync.Error, match=cause):
        weightsync.Publisher(build(), **options)


def each_rank_sends_its_own_changes(wrap, folder):
    run, engine = Run(wrap(build())), build(1).to(HALF)
    with (
        ranks.engine_on_rank_0(engine, swap="in_place") as url,
        weightsync.Publisher(run.model, engines=url, transport="tcp", delta=True) as publisher,
    ):
        sent = [run.send(publisher).bytes_sent for _ in range(2)]
        engine.model.norm.weight.data[0] = 7
        sent.append(run.send(publisher).bytes_sent)
    assert max(sent[1:]) < sent[0] / 10
    expected = weights_of(gathered_into(build(), run.model), HALF)
    if dist.get_rank() == 0:
        assert_same(engine, expected)


CASES = {
    wrap.__name__: functools.partial(each_rank_sends_its_own_changes, wrap)
    for wrap in (fsdp1, fsdp2)
}


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(case):
    ranks.assert_passes(__name__, 2, case)
