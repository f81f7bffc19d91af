"""Publishes CUDA tensors to a receiver on a GPU in the same process."""

import copy
import gc

import pytest
import torch

import models
import weightsync
from reference import assert_same, digest, weights_of


def on_cpu(model):
    state = model if isinstance(model, dict) else model.state_dict()
    return {name: tensor.cpu() for name, tensor in state.items()}


def deliver(trainer, receiver, **options):
    with weightsync.Publisher(trainer, engines=receiver.url, **options) as publisher:
        return publisher.publish(1).wait()


def receive(model, **options):
    return weightsync.Receiver(model, listen="127.0.0.1:0", **options)


@pytest.mark.parametrize("swap", [None, "flip", "in_place"])
@pytest.mark.parametrize("transport", ["auto", "shm", "tcp"])
@pytest.mark.parametrize("build", [models.oddities, models.gpt2])
def test_the_engine_gets_what_peft_and_torch_make_of_the_weights(build, transport, swap):
    trainer = (
        build() if build is models.oddities else models.with_lora(build(), fan_in_fan_out=True)
    )
    engine = build(seed=1).half().cuda()
    before = [parameter.data_ptr() for parameter in engine.parameters()]
    with receive(engine, swap=swap) as receiver:
        report = deliver(copy.deepcopy(trainer).cuda(), receiver, transport=transport)
    gc.collect()
    assert_same(on_cpu(engine), weights_of(trainer, torch.float16))
    assert report.engines[0].transport == transport.replace("auto", "cuda_ipc")
    assert (before == [parameter.data_ptr() for parameter in engine.parameters()]) == (
        swap != "flip"
    )


def test_a_version_has_the_same_digest_from_either_device(tmp_path):
    model = models.with_lora(models.llama(hidden_size=64, intermediate_size=520), r=16)
    reports = []
    for device in ("cpu", "cuda"):
        with weightsync.Publisher(model.to(device), checkpoints=tmp_path / device) as publisher:
            reports.append(publisher.save(1).wait())
    assert len({report.version_id.rsplit("-")[-1] for report in reports}) == 1
    norm = digest(model.base_model.model.model.norm.weight.cpu())
    assert norm in (reports[1].checkpoint / "weightsync.json").read_text()


def test_tensors_may_be_strided_unaligned_and_partly_on_the_cpu():
    def tensors():
        return {
            "transposed": torch.randn(33, 70, device="cuda").T,
            "channels_last": torch.randn(2, 3, 4, 5).cuda().to(memory_format=torch.channels_last),
            "unaligned": torch.randn(5000, device="cuda").bfloat16()[3:],
            "on_cpu": torch.randn(7),
            "fp8": torch.randn(999, device="cuda").to(torch.float8_e4m3fn),
            "complex": torch.randn(99, dtype=torch.complex64, device="cuda"),
        }

    for swap in ("copy", "in_place"):
        trainer, engine = tensors(), tensors()
        with receive(engine, swap=swap) as receiver:
            deliver(trainer, receiver)
        assert_same(on_cpu(engine), on_cpu(trainer))


def test_a_tensor_may_have_more_elements_than_32_bits_count():
    trainer = {"w": torch.empty(2**32 + 77, dtype=torch.float16, device="cuda").normal_()}
    engine = {"w": torch.zeros_like(trainer["w"], dtype=torch.bfloat16)}
    with receive(engine) as receiver:
        deliver(trainer, receiver)
    assert torch.equal(engine["w"], trainer["w"].bfloat16())


@pytest.mark.parametrize("side", [False, True])
def test_the_capture_falls_between_the_writes_on_the_current_stream(side):
    trainer, engine = ({"w": torch.zeros(1 << 20, device="cuda")} for _ in range(2))
    torch.cuda.synchronize()
    stream = torch.cuda.Stream() if side else torch.cuda.current_stream()
    with (
        receive(engine) as receiver,
        weightsync.Publisher(trainer, engines=receiver.url) as publisher,
        torch.cuda.stream(stream),
    ):
        trainer["w"].fill_(3)
        publisher.publish(0).wait()
        torch.cuda._sleep(1_000_000_000)
        trainer["w"].fill_(1)
        update = publisher.publish(1)
        trainer["w"].fill_(2)
        assert not stream.query()
        update.wait()
    assert engine["w"].unique().tolist() == [1]


def test_a_swap_waits_for_work_queued_under_a_pin_on_any_stream():
    trainer, engine = {"w": torch.ones(1 << 20)}, {"w": torch.zeros(1 << 20, device="cuda")}
    with (
        receive(engine) as receiver,
        weightsync.Publisher(trainer, engines=receiver.url) as publisher,
    ):
        publisher.publish(1).wait()
        seen = engine["w"].clone()
        with receiver.pin(), torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1_000_000_000)
            seen.copy_(engine["w"])
        trainer["w"].fill_(2)
        publisher.publish(2).wait()
    torch.cuda.synchronize()
    assert (seen.unique().tolist(), engine["w"].unique().tolist()) == ([1], [2])


def test_a_graph_can_be_captured_under_a_pin_while_a_version_is_staged():
    trainer, engine = {"w": torch.ones(1 << 24)}, {"w": torch.zeros(1 << 24, device="cuda")}
    graph = torch.cuda.CUDAGraph()
    with (
        receive(engine) as receiver,
        weightsync.Publisher(trainer, engines=receiver.url) as publisher,
    ):
        with receiver.pin(), torch.cuda.graph(graph):
            update = publisher.publish(1)
            with pytest.raises(TimeoutError):
                update.wait(timeout=1)
            total = engine["w"] + 1
        update.wait()
    graph.replay()
    assert total.unique().tolist() == [2]


def test_a_value_that_overflows_the_engines_dtype_is_refused_by_the_wait():
    trainer = {"w": torch.full((100,), 7e4, device="cuda")}
    engine = {"w": torch.zeros(100, dtype=torch.float16, device="cuda")}
    with receive(engine) as receiver, pytest.raises(weightsync.NonFinite, match="overflows F16"):
        deliver(trainer, receiver)
    assert receiver.version is None and not engine["w"].any()


def test_nccl_on_one_gpu_is_explained():
    weights = {"w": torch.zeros(4, device="cuda")}
    with receive(weights) as receiver, pytest.raises(weightsync.EngineError, match="on one GPU"):
        deliver(weights, receiver, transport="nccl")
