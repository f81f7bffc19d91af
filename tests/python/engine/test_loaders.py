"""Engines that take whole tensors through code of their own: loaders, and clients."""

import contextlib
import threading

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import given, settings

import models
import outside
import weightsync
from reference import assert_same, frozen, weights_of
from stand_in_loaders import Engine, NewClient
from weightsync._trainer import full_tensors

HALF = torch.bfloat16


@pytest.fixture(params=["direct", "shm", "tcp", "shm, no snapshot"])
def connect(request, stack):
    def connect(model, receiver, **options):
        transport, _, rest = request.param.partition(", ")
        if transport != "direct":
            receiver, options = receiver.url, options | {"transport": transport}
        publisher = weightsync.Publisher(model, engines=receiver, snapshot=not rest, **options)
        return stack.enter_context(publisher)

    return connect


@pytest.fixture
def tiny_buckets(monkeypatch):
    monkeypatch.setattr(full_tensors, "BUCKET_BYTES", 2000)


def test_a_loader_gets_each_version_merged_and_whole(connect, receive, tiny_buckets):
    model, engine, commits = models.with_lora(models.llama()), Engine(), []
    receiver = receive(engine.load_weights, on_commit=commits.append)
    publisher = connect(model, receiver)
    for step in (1, 2, 3):
        models.perturb(model)
        report = publisher.publish(step).wait()
        with receiver.pin() as version:
            assert (version, receiver.version_id) == (step, report.version_id)
            assert_same(engine.model, weights_of(model, torch.float32))
        publisher.release()
    assert commits == [1, 2, 3]
    assert outside.request(receiver.url, "/v1/weights")[1]["version"] == 3


def test_scalars_integers_and_empty_tensors_keep_their_values(connect, receive):
    taken = {}
    connect(models.oddities(), receive(taken.update), dtype=HALF).publish(1).wait()
    assert_same(taken, weights_of(models.oddities(), HALF))


def test_tensors_that_it_keeps_or_writes_harm_no_version(connect, receive):
    model, rounds = {"a": torch.zeros(5000), "b": torch.zeros(7)}, []

    def load_weights(weights):
        if rounds:
            assert all((tensor == -1).all() for tensor in rounds.pop().values())
        rounds.append(dict(weights))
        assert_same(rounds[-1], model)
        for tensor in rounds[-1].values():
            tensor.fill_(-1)

    publisher = connect(model, receive(load_weights))
    for step in range(5):
        model["a"] += 1
        publisher.publish(step).wait()
    assert len(rounds) == 1


def test_a_loaders_error_reaches_the_trainer_and_the_next_version_repairs(
    connect, receive, tiny_buckets
):
    model, engine = models.llama(), Engine()
    receiver = receive(engine.load_weights)
    publisher = connect(model, receiver)
    engine.fails_at = 5
    with pytest.raises(weightsync.EngineError, match=r"ValueError: no room for model\.layers"):
        publisher.publish(1).wait()
    with pytest.raises(weightsync.EngineError, match="not whole"), receiver.pin():
        pass
    engine.fails_at = None
    publisher.publish(2).wait()
    with receiver.pin():
        assert_same(engine.model, model)


def test_a_write_to_a_tied_tensor_does_not_pass_for_its_twin(connect, receive):
    receiver = receive(lambda weights: [tensor.mul_(2) for _, tensor in weights])
    with pytest.raises(weightsync.EngineError, match=r"to which lm_head\.weight is tied"):
        connect(models.llama(), receiver).publish(1).wait()


def test_a_loader_may_write_to_parameters(connect, receive):
    weight = torch.nn.Parameter(torch.zeros(3))
    receiver = receive(lambda weights: [weight.copy_(tensor) for _, tensor in weights])
    connect({"w": torch.ones(3)}, receiver).publish(1).wait()
    assert weight.tolist() == [1, 1, 1]


async def never_awaited(weights):
    list(weights)


@pytest.mark.parametrize(
    ("load_weights", "text"),
    [
        (next, "after reading 1 of the 21 tensors"),
        (lambda weights: {name for name, _ in weights if "nothing" in name}, "loaded no tensor"),
        (never_awaited, "is async"),
    ],
)
def test_a_loader_that_does_not_load_all_is_no_success(load_weights, text, connect, receive):
    receiver = receive(load_weights)
    with pytest.raises(weightsync.EngineError, match=text):
        connect(models.llama(), receiver).publish(1).wait()
    assert receiver.version is None


def test_nan_is_refused_before_the_loader_runs(connect, receive):
    model, engine = models.llama(), Engine()
    model.model.norm.weight.data[-1] = torch.inf
    with pytest.raises(weightsync.NonFinite):
        connect(model, receive(engine.load_weights)).publish(1)
    assert not engine.threads


@pytest.mark.parametrize("call", ["close", "pin"])
def test_a_loader_cannot_wait_for_itself(call, connect, receive):
    receiver = receive(lambda _: getattr(receiver, call)())
    with pytest.raises(weightsync.EngineError, match=f"load_weights cannot call {call}"):
        connect(models.llama(), receiver).publish(1).wait()


def test_a_loader_waits_for_pins(connect, receive):
    engine = Engine()
    receiver = receive(engine.load_weights, swap_timeout=0.05)
    publisher = connect(models.llama(), receiver)
    with receiver.pin(), pytest.raises(weightsync.EngineError, match="still open"):
        publisher.publish(1).wait()
    assert not engine.threads


def test_the_newest_publisher_holds_a_loader_whatever_its_tensors(connect, receive):
    taken = {}
    receiver = receive(taken.update, skip="^skipped", rename={"^b": "c"})
    older = connect({"a": torch.ones(2)}, receiver)
    connect({"b": torch.ones(3), "skipped": torch.ones(1)}, receiver).publish(1).wait()
    with pytest.raises(weightsync.Fenced):
        older.publish(2).wait()
    assert list(taken) == ["c"]


def test_an_adapter_alone_is_refused_as_the_base_cannot_be_compared(connect, receive):
    with pytest.raises(weightsync.Mismatch, match="merge=False"):
        connect(models.with_lora(models.llama()), receive(print), merge=False)


def test_in_the_trainers_process_it_runs_on_the_callers_thread_and_only_then(receive):
    engine, kept = Engine(), []
    engines = [receive(engine.load_weights, listen=None), receive(kept.append, listen=None)]
    with weightsync.Publisher(models.llama(), engines=engines) as publisher:
        with pytest.raises(weightsync.EngineError, match="loader 1 of rank 0"):
            publisher.publish(1).wait()
        with pytest.raises(weightsync.Error, match="only within the call"):
            next(kept[0])
    assert engine.threads == {threading.current_thread()}


def test_a_folder_can_be_pushed_to_a_loader_but_not_verified(receive, tmp_path):
    engine = Engine()
    receiver = receive(engine.load_weights)
    models.llama().save_pretrained(tmp_path)
    assert outside.run("push", tmp_path, receiver.url).returncode == 0
    assert_same(engine.model, models.llama())
    assert "cannot be hashed" in outside.run("verify", receiver.url).stderr


class OldClient:
    def __init__(self):
        self.taken, self.calls = {}, []

    def update_named_param(self, name, weights):
        self.taken[name] = weights

    def flush_cache(self):
        self.calls.append("reset")


class ClientWithRounds(OldClient):
    @contextlib.contextmanager
    def weight_update(self):
        assert not self.taken
        yield
        self.calls.append("update")


@pytest.mark.parametrize("kind", [NewClient, OldClient, ClientWithRounds])
def test_a_client_gets_every_tensor_and_then_its_cache_reset(kind, tiny_buckets):
    model, client = models.with_lora(models.llama()), kind()
    with weightsync.Publisher(model, engines=[client], dtype=HALF) as publisher:
        (report,) = publisher.publish(1).wait().engines
    assert_same(client.taken, weights_of(model, HALF))
    assert client.calls == ["update", "reset"][kind is OldClient :]
    assert (report.name, report.transport) == (f"the {kind.__name__}", "direct")


def test_a_client_needs_a_dtype_and_a_reset_that_works():
    client = OldClient()
    with pytest.raises(weightsync.Error, match="dtype="):
        weightsync.Publisher(models.llama(), engines=client)
    client.flush_cache = lambda: False
    publisher = weightsync.Publisher(models.llama(), engines=client, dtype=HALF)
    publisher.publish(1)
    with pytest.raises(weightsync.EngineError, match="flush_cache has failed"):
        publisher.close()


def test_weights_that_change_during_the_call_are_caught(tiny_buckets):
    model, client = models.llama(), OldClient()
    client.update_named_param = lambda *_: models.perturb(model)
    with (
        weightsync.Publisher(model, engines=client, dtype=HALF) as publisher,
        pytest.raises(weightsync.EngineError, match="does not match its digest"),
    ):
        publisher.publish(1).wait()
    assert client.calls == []


@settings(max_examples=25)
@given(
    st.integers(64, 9000),
    st.sampled_from(["shm", "tcp"]),
    st.sampled_from(["flip", "copy", "in_place"]),
    st.sampled_from([models.llama, models.gpt2, models.oddities]),
)
def test_with_no_snapshot_the_result_is_the_same_at_every_size(bucket, transport, swap, build):
    model, engine = build(), build(1)
    with (
        pytest.MonkeyPatch.context() as patch,
        weightsync.Receiver(engine, listen="127.0.0.1:0", swap=swap) as receiver,
    ):
        patch.setattr(full_tensors, "BUCKET_BYTES", bucket)
        options = {"engines": receiver.url, "transport": transport, "snapshot": False}
        with weightsync.Publisher(model, **options) as publisher:
            for step in range(3):
                models.perturb(model)
                expected = frozen(model)
                assert publisher.publish(step).done()
                models.perturb(model)
                assert_same(engine, expected)


def test_with_no_snapshot_nan_spoils_no_engine_that_swaps_in_place(
    receive, publish_to, tiny_buckets
):
    model, engine = models.llama(), models.llama(1)
    model.model.norm.weight.data[-1] = torch.nan
    with pytest.raises(weightsync.NonFinite):
        publish_to(model, receive(engine, swap="in_place"), snapshot=False).publish(1)
    assert_same(engine, models.llama(1))


@pytest.mark.parametrize("options", [{"dtype": weightsync.Fp8("channel")}, {"merge": False}, {}])
def test_with_no_snapshot_a_checkpoint_has_the_same_bytes(options, tmp_path, tiny_buckets):
    model, files = models.with_lora(models.llama(), use_dora=True), []
    for snapshot in (True, False):
        given = options | {"checkpoints": tmp_path / str(snapshot), "snapshot": snapshot}
        with weightsync.Publisher(model, **given) as publisher:
            (file,) = publisher.save(1).wait().checkpoint.glob("*.safetensors")
        files.append(file.read_bytes())
    assert files[0] == files[1]


def test_with_no_snapshot_weights_that_change_between_the_passes_are_not_saved(tmp_path):
    model = models.llama()

    class Tokenizer:
        def save_pretrained(self, folder):
            models.perturb(model)

    checkpoints = weightsync.Checkpoints(tmp_path, tokenizer=Tokenizer())
    with (
        weightsync.Publisher(model, checkpoints=checkpoints, snapshot=False) as publisher,
        pytest.raises(weightsync.CheckpointError, match="has changed during the call"),
    ):
        publisher.save(1).wait()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("snapshot", [True, False])
def test_release_frees_what_both_sides_keep(snapshot, transport, receive, publish_to):
    from suite.memory import baseline

    size = 64 << 20
    model, engine = ({"a": torch.full((size // 4,), value)} for value in (1.0, 2.0))
    publisher = publish_to(model, receive(engine), transport=transport, snapshot=snapshot)
    before = baseline()
    for step in (1, 2):
        model["a"] += 1
        publisher.publish(step).wait()
        assert baseline() - before > size
        publisher.release()
        assert baseline() - before < size / 8
        assert_same(engine, model)
