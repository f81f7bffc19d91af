"""One trainer process and its engines."""

import pickle
import socket
import subprocess
import sys
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import models
import outside
import weightsync
from reference import CONVERTIBLE, assert_same, cast, frozen, weights_of

HALF = torch.bfloat16


def test_each_version_arrives_bit_for_bit(receive, publish_to, transport, swap):
    model, engine = models.oddities(), models.oddities(1).to(HALF)
    receiver = receive(engine, swap=swap)
    publisher = publish_to(model, receiver, transport=transport)
    assert (receiver.version, receiver.version_id) == (None, None)
    for step in range(5):
        models.perturb(model)
        report = publisher.publish(step).wait()
        assert_same(engine, weights_of(model, HALF))
        assert (receiver.version, receiver.version_id) == (step, report.version_id)
    assert engine.head.weight is engine.module.weight


def test_auto_reports_its_choice_and_tied_tensors_travel_once(receive, publish_to):
    model = models.llama()
    receiver = receive(models.llama(1).to(HALF))
    report = publish_to(model, receiver).publish(3).wait()
    assert [(e.name, e.transport) for e in report.engines] == [(receiver.url, "shm")]
    assert (
        report.bytes_sent == report.metrics()["weightsync/bytes_sent"] == 2 * model.num_parameters()
    )
    assert 0 < report.capture_seconds <= report.seconds
    assert pickle.loads(pickle.dumps(report)) == report


def test_a_step_may_repeat_under_a_new_identity(receive, publish_to):
    publisher = publish_to(models.llama(), receive(models.llama(1)))
    assert len({publisher.publish(7).wait().version_id for _ in range(3)}) == 3


def test_the_engine_gets_the_values_from_the_moment_of_the_call(
    receive, publish_to, transport, swap
):
    model, engine = models.llama(), models.llama(1).to(HALF)
    receiver = receive(engine, swap=swap)
    publisher = publish_to(model, receiver, transport=transport)
    expected = weights_of(model, HALF)
    with receiver.pin():  # holds the delivery up
        update = publisher.publish(1)
        models.train_step(model, models.optimizer_for(model), 0)
        with pytest.raises(TimeoutError):
            update.wait(timeout=0.01)
        assert not update.done()
    update.wait()
    assert update.done()
    assert_same(engine, expected)


def test_a_tensor_that_rarely_changes_never_goes_back(receive, publish_to, transport):
    model, engine = models.llama(), models.llama(1)
    publisher = publish_to(model, receive(engine, swap="flip"), transport=transport)
    for step in range(10):
        model.model.embed_tokens.weight.data += 1
        model.model.norm.weight.data += step % 3 == 0
        publisher.publish(step).wait()
        assert_same(engine, model)


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 9) | st.just(131), max_size=3))
    dtype = draw(st.sampled_from([torch.float32, HALF, *CONVERTIBLE.values()]))
    made = (torch.rand([2 * extent for extent in shape]) * 100).to(dtype)
    view = made[tuple(slice(None, None, 2) if draw(st.booleans()) else slice(n) for n in shape)]
    return view.permute(draw(st.permutations(range(len(shape)))))


@settings(max_examples=60)
@given(
    st.lists(tensors(), min_size=1, max_size=6),
    st.sampled_from(["shm", "tcp"]),
    st.sampled_from(["flip", "copy", "in_place"]),
    st.sampled_from([torch.float32, HALF, torch.float16]),
)
def test_any_mix_of_dtypes_shapes_and_strides_arrives(listed, transport, swap, target):
    model = {f"t{i}": tensor for i, tensor in enumerate(listed)}
    castable = (torch.float32, HALF, torch.float16)
    expected = {k: t.to(target if t.dtype in castable else t.dtype) for k, t in model.items()}
    engine = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}  # strided too
    with (
        weightsync.Receiver(engine, listen=None, swap=swap) as receiver,
        weightsync.Publisher(model, engines=[receiver], transport=transport) as publisher,
    ):
        assert publisher.publish(1).done()  # a receiver in this process is waited for
    assert_same(engine, expected)
    assert_same(dict(weightsync.full_tensors(model, dtype=target)), expected)


def test_a_tensor_many_times_the_window_arrives(receive, publish_to, transport):
    model = {"wide": torch.randn(70_000_001)}
    engine = {"wide": torch.zeros(70_000_001, dtype=HALF)}
    publish_to(model, receive(engine), transport=transport).publish(1).wait()
    assert_same(engine, cast(model, HALF))


def test_a_callable_and_a_wrapped_state_dict_are_models_too(receive, publish_to):
    model, engine = models.llama(), models.llama(1)
    receiver = receive(torch.compile(engine, backend="eager"))
    wrapped = torch.nn.DataParallel(torch.compile(model, backend="eager"))
    for source in (
        wrapped.state_dict(),
        lambda: ((k, v + 0) for k, v in wrapped.state_dict().items()),
    ):
        models.perturb(model)
        publish_to(source, receiver).publish(1).wait()
        assert_same(engine, model)


def test_a_replaced_parameter_is_read_from_its_new_memory(receive, publish_to):
    model, engine = models.llama(), models.llama(1)
    publisher = publish_to(model, receive(engine))
    publisher.publish(1).wait()
    model.model.norm.weight = torch.nn.Parameter(torch.randn(28))
    model.model.layers[0].mlp.up_proj.weight.data = torch.randn(28, 43).T
    model.model.layers[1].to(HALF)
    publisher.publish(2).wait()
    assert_same(engine, weights_of(model, torch.float32))


def test_a_tied_trainer_fills_both_of_an_untied_engine(receive, publish_to, transport, swap):
    model, engine = models.llama(), models.llama(1, tie_word_embeddings=False)
    publish_to(model, receive(engine, swap=swap), transport=transport).publish(1).wait()
    assert_same(engine, model)
    assert engine.lm_head.weight.data_ptr() != engine.model.embed_tokens.weight.data_ptr()


def test_two_publishers_share_a_process(receive, publish_to):
    pairs = [(build(), build(1)) for build in (models.llama, models.gpt2)]
    publishers = [publish_to(model, receive(engine)) for model, engine in pairs]
    for update in [publisher.publish(1) for publisher in publishers]:
        update.wait()
    for model, engine in pairs:
        assert_same(engine, model)


def test_the_newest_publisher_takes_the_engine_over(receive, publish_to, transport):
    old, new, engine = (models.llama(seed) for seed in range(3))
    receiver = receive(engine)
    fenced = publish_to(old, receiver, transport=transport)
    fenced.publish(1).wait()
    publish_to(new, receiver, transport=transport).publish(1).wait()
    for step in (2, 3, 4):
        with pytest.raises(weightsync.Fenced):
            fenced.publish(step).wait()
    assert_same(engine, new)


def test_an_engine_that_starts_late_is_waited_for(stack, receive):
    model, engine = models.llama(), models.llama(1)
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        threading.Timer(0.3, lambda: receive(engine, listen=address)).start()
        with weightsync.Publisher(model, engines=[f"HTTP://{address}/v1/"]) as publisher:
            publisher.publish(1).wait()
    assert_same(engine, model)


def test_after_an_engine_restarts_the_next_publish_works(receive, publish_to, transport):
    model, steady, restarted = (models.llama(seed) for seed in range(3))
    receivers = receive(steady), receive(models.llama(3))
    publisher = publish_to(model, *receivers, transport=transport)
    publisher.publish(1).wait()
    served = frozen(model)
    receivers[1].close()
    for step in (2, 3, 4):
        models.perturb(model)
        with pytest.raises(weightsync.EngineError, match=f"step {step} to {receivers[1].url}"):
            publisher.publish(step).wait()
        assert_same(steady, served)
    receive(restarted, listen=receivers[1].url)
    publisher.publish(5).wait()
    assert_same(steady, model)
    assert_same(restarted, model)


@pytest.mark.parametrize("accepts", [False, True])
def test_an_unreachable_engine_is_an_error_that_names_it(accepts):
    with outside.dead_engine(accepts) as url, pytest.raises(weightsync.EngineError, match=url):
        weightsync.Publisher(models.llama(), engines=[url], timeout=0.3)


def test_a_closed_publisher_says_so():
    with weightsync.Publisher(models.llama()) as publisher:
        publisher.publish(1).wait()
    publisher.close()
    with pytest.raises(weightsync.Error, match="closed"):
        publisher.publish(2)


def test_a_small_dev_shm_is_no_limit():
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && "$@"', "-"]
    if subprocess.run([*small, "true"], capture_output=True).returncode != 0:
        pytest.skip("this system allows no private mounts")
    script = """if True:
        import torch, weightsync
        model, engine = {"w": torch.randn(40_000_000)}, {"w": torch.zeros(40_000_000)}
        with weightsync.Receiver(engine, listen="127.0.0.1:0") as receiver:
            with weightsync.Publisher(model, engines=[receiver.url]) as publisher:
                report = publisher.publish(1).wait()
        print(report.engines[0].transport, model["w"].equal(engine["w"]))
    """
    done = subprocess.run([*small, sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "shm True\n", done.stderr
