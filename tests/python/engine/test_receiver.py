"""Swaps, pins and the engine's memory."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers

import models
import outside
import weightsync
from reference import assert_same, frozen


def filled(value):
    return {f"w{i}": torch.full((50_000,), float(value)) for i in range(8)}


def swap_waits(receiver):
    """Whether a new pin, from another thread, would have to queue."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(
            lambda: receiver._native.pin(weightsync._native.Nesting.OUTERMOST, 0) is None
        ).result()


def test_a_pin_sees_exactly_one_version(receive, publish_to, transport, swap):
    model, engine = filled(0), filled(0)
    receiver = receive(engine, swap=swap)
    publisher = publish_to(model, receiver, transport=transport)

    def read():
        seen = set()
        while 40 not in seen:
            with receiver.pin() as version:
                values = {float(x) for tensor in engine.values() for x in tensor.aminmax()}
            assert values == {version or 0}
            seen.add(version)
        return seen

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        for step in range(1, 41):
            model.update(filled(step))
            publisher.publish(step)
        assert len(set().union(*(reader.result(60) for reader in readers))) > 2


def test_pins_nest_while_a_swap_waits_and_new_ones_queue(receive, publish_to, swap):
    receiver = receive(filled(0), swap=swap)
    publisher = publish_to(filled(1), receiver)

    def pinned_version():
        with receiver.pin() as version:
            return version

    with ThreadPoolExecutor(1) as pool:
        with receiver.pin():
            update = publisher.publish(1)
            outside.until(lambda: swap_waits(receiver))
            newcomer = pool.submit(pinned_version)
            assert pinned_version() is None
        assert newcomer.result() == 1
    update.wait()


def test_pins_work_under_asyncio(receive, publish_to):
    receiver = receive(filled(0))
    publisher = publish_to(filled(1), receiver)

    async def pinned_version(start):
        await start.wait()
        async with receiver.pin() as version:
            return version

    async def main():
        start = asyncio.Event()
        newcomer = asyncio.create_task(pinned_version(start))
        async with receiver.pin():
            publisher.publish(1)
            await asyncio.to_thread(outside.until, lambda: swap_waits(receiver))
            start.set()
            child = await asyncio.create_task(pinned_version(start))
        return child, await newcomer

    assert asyncio.run(main()) == (None, 1)


def test_a_swap_gives_up_on_a_pin_that_stays(receive, publish_to, transport, swap):
    model, engine = filled(1), filled(0)
    receiver = receive(engine, swap=swap, swap_timeout=0.1)
    publisher = publish_to(model, receiver, transport=transport)
    publisher.publish(1).wait()
    with receiver.pin():
        for step in (2, 3, 4):
            model.update(filled(step))
            with pytest.raises(weightsync.EngineError, match=r"1 pin.*still open.*serves step 1"):
                publisher.publish(step).wait()
            assert_same(engine, filled(1))
    publisher.publish(4).wait()
    assert_same(engine, filled(4))


def test_the_hook_runs_on_the_new_weights_before_any_request(receive, publish_to, swap):
    engine, calls = filled(0), []

    def on_commit(step):
        with receiver.pin() as version:
            calls.append((step, version, engine["w7"][-1].item(), swap_waits(receiver)))

    receiver = receive(engine, swap=swap, on_commit=on_commit)
    publish_to(filled(3), receiver).publish(5).wait()
    assert calls == [(5, 5, 3.0, True)]


def test_a_hook_that_raises_is_reported_and_harms_no_later_version(receive, publish_to):
    model, engine = filled(0), filled(0)
    receiver = receive(engine, swap="flip", on_commit=lambda step: 1 / (step - 1))
    publisher = publish_to(model, receiver)
    with pytest.raises(weightsync.EngineError, match=r"on_commit failed.*ZeroDivisionError"):
        publisher.publish(1).wait()
    model.update(filled(2))
    with receiver.pin():
        update = publisher.publish(2)
        assert_same(engine, filled(0))
    update.wait()
    assert_same(engine, filled(2))


@pytest.mark.parametrize("swap", ["copy", "in_place"])
def test_addresses_stay_fixed_unless_it_flips(receive, publish_to, transport, swap):
    engine = models.llama(1)
    outside_view = engine.state_dict()
    publish_to(models.llama(), receive(engine, swap=swap), transport=transport).publish(1).wait()
    assert_same(outside_view, models.llama())


def test_a_model_built_in_inference_mode_takes_versions(receive, publish_to, swap):
    model = models.llama()
    with torch.inference_mode():
        engine = models.llama(1)
    publish_to(model, receive(engine, swap=swap)).publish(1).wait()
    with torch.inference_mode():
        assert models.loss_of(engine, 0) == models.loss_of(model, 0)


@pytest.mark.parametrize("loader", ["from_pretrained", "shared_mapping"])
def test_the_file_that_the_engine_maps_is_never_written(
    receive, publish_to, tmp_path, swap, loader
):
    model = models.llama()
    if loader == "from_pretrained":
        models.llama(1).save_pretrained(tmp_path)
        engine = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    else:
        engine = models.llama(1)
        torch.save(engine.state_dict(), tmp_path / "model.pt")
        with torch.serialization.set_default_mmap_options(1):  # MAP_SHARED
            engine.load_state_dict(torch.load(tmp_path / "model.pt", mmap=True), assign=True)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    given = engine if swap == "flip" else engine.state_dict()  # whose tensors are only views
    publish_to(model, receive(given, swap=swap)).publish(1).wait()
    assert_same(engine, model)
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_an_engine_that_writes_its_weights_harms_no_one(receive, publish_to, transport, tmp_path):
    model, writer, other = (models.llama(seed) for seed in range(3))
    receivers = receive(writer), receive(other)
    publisher = publish_to(model, *receivers, transport=transport, checkpoints=tmp_path)
    for step in range(5):
        models.perturb(model)
        publisher.publish(step, save=True).wait("serving")
        assert_same(writer, model)
        models.perturb(writer)
        assert_same(other, model)


def test_the_model_outlives_both_ends(transport, tmp_path):
    model, engine = models.llama(), models.llama(1)
    with (
        weightsync.Receiver(engine, listen="127.0.0.1:0") as receiver,
        weightsync.Publisher(model, engines=[receiver.url], transport=transport) as publisher,
    ):
        publisher.publish(1).wait()
    with receiver.pin() as version:
        assert version == 1
    del receiver, publisher
    gc.collect()
    assert models.loss_of(engine, 0) == models.loss_of(model, 0)
    safetensors.torch.save_model(engine, tmp_path / "saved")
    models.train_step(engine, models.optimizer_for(engine), 0)


def test_an_engine_that_replaces_a_tensor_gets_the_version_there(receive, publish_to, swap):
    model, engine = models.llama(), models.llama(1)
    publisher = publish_to(model, receive(engine, swap=swap))
    for step in range(4):
        engine.model.norm.weight = torch.nn.Parameter(torch.zeros(28))
        publisher.publish(step).wait()
        assert_same(engine, model)
    served = frozen(engine.half())
    with pytest.raises(weightsync.EngineError, match="changed shape or dtype in the engine"):
        publisher.publish(5).wait()
    assert_same(engine, served)


def test_closing_fails_a_swap_that_waits(receive, publish_to):
    engine = filled(0)
    receiver = receive(engine)
    with receiver.pin():
        update = publish_to(filled(1), receiver).publish(1)
        outside.until(lambda: swap_waits(receiver))
        receiver.close()
    with pytest.raises(weightsync.EngineError, match="closed"):
        update.wait()
    assert_same(engine, filled(0))


def test_a_table_that_is_bound_anew_gets_the_version(receive, publish_to, swap):
    model, engine = models.llama(), models.llama(1)
    publisher = publish_to(model, receive(engine, swap=swap))
    engine.model.norm._parameters = {"weight": torch.nn.Parameter(torch.zeros(28))}
    publisher.publish(1).wait()
    assert_same(engine, model)


@pytest.mark.parametrize("puts_back", [False, True])
def test_a_tensor_replaced_during_a_walk_gets_later_versions(receive, publish_to, swap, puts_back):
    def meddle():
        if not puts_back:
            engine[0].bias = torch.nn.Parameter(torch.zeros(3))
        elif engine[0].bias is not own:
            engine[0].bias = own

    class Meddling(dict):
        """A walk reads it once, where another thread could get its turn."""

        act = None

        def items(self):
            act, self.act = self.act, None
            if act:
                act()
            return super().items()

    model, engine = (torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in "ab")) for _ in "ab")
    own = engine[0].bias
    engine._buffers, engine[1]._buffers = Meddling(), Meddling()
    engine[1]._buffers.act = meddle
    if puts_back:
        engine._buffers.act = lambda: setattr(engine[0], "bias", torch.nn.Parameter(torch.zeros(3)))
    publish_to(model, receive(engine, swap=swap)).publish(1).wait()
    assert engine[1]._buffers.act is None
    assert_same(engine, model)


def rename_a_weight(engine):
    engine.model.norm._parameters["gain"] = engine.model.norm._parameters.pop("weight")


def add_a_first_buffer(engine):
    engine.model.norm.register_buffer("count", torch.zeros(1))


def tie_by_data(engine):
    engine.model.norm.weight.data = engine.model.layers[0].input_layernorm.weight.data


@pytest.mark.parametrize("change", [rename_a_weight, add_a_first_buffer, tie_by_data])
def test_an_engine_whose_tensors_change_unseen_refuses(receive, publish_to, swap, change):
    engine = models.llama(1)
    publisher = publish_to(models.llama(), receive(engine, swap=swap))
    publisher.publish(1).wait()
    change(engine)
    with pytest.raises(weightsync.EngineError, match="gained, lost or untied"):
        publisher.publish(2).wait()


def test_tensors_replaced_while_a_swap_waits_get_the_version(receive, publish_to, swap):
    model, engine = models.llama(), models.llama(1)
    receiver = receive(engine, swap=swap)
    with receiver.pin():
        update = publish_to(model, receiver).publish(1)
        outside.until(lambda: swap_waits(receiver))
        engine.model.norm.weight = torch.nn.Parameter(torch.zeros(28))
        engine.model.layers[0] = models.llama(2).model.layers[0]
    update.wait()
    assert_same(engine, model)


def test_a_hook_that_closes_its_receiver_gets_an_error_and_no_deadlock(receive, publish_to):
    receiver = receive(filled(0), on_commit=lambda step: receiver.close())
    with pytest.raises(weightsync.EngineError, match="another thread"):
        publish_to(filled(1), receiver).publish(1).wait()
