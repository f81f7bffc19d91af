"""Real FSDP ranks whose only process group is NCCL, and an engine under a captured CUDA graph."""

import atexit
import contextlib
import functools
import io
import itertools
import os
import signal
import threading

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy

import graphed_engine
import models
import ranks
import weightsync
from reference import assert_same, weights_of
from weightsync._commands import workers
from wrappings import WRAPPINGS, fsdp1, fsdp2, gathered_into

CASE_SECONDS = 60
LARGE = 1 << 25  # elements: more than NCCL buffers, so that a send waits for its receive
OFFLOADED = {
    "fsdp1_offloaded": functools.partial(fsdp1, cpu_offload=CPUOffload(offload_params=True)),
    "fsdp2_offloaded": functools.partial(fsdp2, offload_policy=CPUOffloadPolicy()),
}


def set_up_rank():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # the engine's too
    if os.environ["RANK"] == "0":
        engine()
    graphed_engine.place(int(os.environ["RANK"]))
    return "nccl"


@functools.cache
def engine():
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(workers.start(graphed_engine.Engine, 1))


def start_engine(swap=None):
    return ranks.from_rank_0(engine().call("start", swap)[0] if dist.get_rank() == 0 else None)


def trainable(lora):
    model = models.llama(hidden_size=32)
    return models.with_lora(model) if lora else model


def on_cpu(tensors):
    return {name: tensor.cpu() for name, tensor in dict(tensors).items()}


@torch.no_grad()
def assert_serves(step, expected):
    if dist.get_rank() != 0:
        return
    answer = io.BytesIO(engine().call("answer")[0])
    version, weights, logits = torch.load(answer, map_location="cpu")
    assert version == step
    assert_same(dict(weights), expected)
    eager = graphed_engine.build()
    eager.load_state_dict(expected)
    assert torch.equal(logits, graphed_engine.logits(eager).cpu())


def check(wrapping, lora, transport, swap, folder):
    model = (WRAPPINGS | OFFLOADED)[wrapping](trainable(lora).cuda())
    optimizer = models.optimizer_for(model)
    url = start_engine(swap)
    with weightsync.Publisher(model, engines=url, checkpoints=folder, transport=transport) as sync:
        sync.publish(0).wait()
        assert_serves(0, weights_of(trainable(lora), torch.bfloat16))
        for step in (1, 2, 3):  # the engine swaps during the next step
            models.train_step(model, optimizer, step, "cuda")
            update = sync.publish(step, save=step == 3)
        report = update.wait()
    assert report.engines[0].transport == {"auto": "shm" if "off" in wrapping else "nccl"}.get(
        transport, transport
    )
    if wrapping == "fsdp2_offloaded":  # torch gathers only what is on the mesh's device
        state = {name: t.cuda().full_tensor() for name, t in model.state_dict().items()}
        unwrapped = trainable(lora)
        unwrapped.load_state_dict(state)
    else:
        unwrapped = gathered_into(trainable(lora), model)
    expected = weights_of(unwrapped, torch.bfloat16)
    assert_serves(3, expected)
    saved = safetensors.torch.load_file(report.checkpoint / "model.safetensors")
    assert_same(saved | {"lm_head.weight": saved["model.embed_tokens.weight"]}, expected)
    full = dict(weightsync.full_tensors(model, dtype=torch.float16))
    assert {tensor.is_cuda for tensor in full.values()} == {wrapping not in OFFLOADED}
    assert_same(on_cpu(full), weights_of(unwrapped, torch.float16))


def the_host_does_not_wait_for_the_gpu(folder):
    model = fsdp2(trainable(True).cuda())
    with weightsync.Publisher(model, engines=start_engine(), transport="cuda_ipc") as sync:
        sync.publish(0).wait()
        torch.cuda._sleep(2_000_000_000)
        busy = torch.cuda.current_stream().record_event()
        update = sync.publish(1)
        assert not busy.query()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.to_local().zero_()
        update.wait()
    assert_serves(1, weights_of(trainable(True), torch.bfloat16))


def nan_on_one_rank_is_refused_on_all(folder):
    model = fsdp2(trainable(False).cuda())
    with weightsync.Publisher(model, engines=start_engine("in_place"), transport="nccl") as sync:
        sync.publish(0).wait()
        norm = model.model.norm.weight.detach().to_local()
        norm[0] = torch.nan if dist.get_rank() == 1 else 1
        with pytest.raises(weightsync.NonFinite, match=r"model\.norm\.weight holds NaN"):
            sync.publish(1).wait()
        assert_serves(0, weights_of(trainable(False), torch.bfloat16))
        norm[0] = 1
        sync.publish(2).wait()
    assert_serves(2, weights_of(trainable(False), torch.bfloat16))


def start_plain_engine(swap=None):
    is_first = dist.get_rank() == 0
    return ranks.from_rank_0(engine().call("start_plain", LARGE, swap)[0] if is_first else None)


def assert_plain_engine_has(value):
    assert dist.get_rank() != 0 or engine().call("values") == [[value]]


def free_some_memory():
    """Freeing waits for the whole GPU, and meanwhile other threads' CUDA calls may block."""
    torch.empty(LARGE, device="cuda")
    torch.cuda.empty_cache()


def a_trainer_may_wait_for_its_gpu_before_the_commit(folder):
    weights = {"w": torch.zeros(LARGE, device="cuda")}
    for swap in ("copy", "in_place"):
        url = start_plain_engine(swap)
        with weightsync.Publisher(weights, engines=url, transport="nccl", timeout=20) as sync:
            for step in (1, 2):
                torch.cuda._sleep(200_000_000)
                weights["w"].fill_(step)
                update = sync.publish(step)
                weights["w"][:9].erfinv_() if swap == "copy" else weights["w"][:9].digamma_()
                free_some_memory()  # the line above has launched a kernel that was not loaded
                update.wait()
        assert_plain_engine_has(2)


def training_survives_an_engine_that_hangs_and_then_dies(folder):
    weights = {"w": torch.ones(LARGE, device="cuda")}
    model = fsdp2(trainable(False).cuda())
    optimizer = models.optimizer_for(model)
    pid = ranks.from_rank_0(engine().call("pid")[0] if dist.get_rank() == 0 else None)

    def signal_engine(number):
        if dist.get_rank() == 0:
            os.kill(pid, number)
        dist.barrier()

    url = start_plain_engine()
    with weightsync.Publisher(weights, engines=url, transport="nccl", timeout=8) as sync:
        sync.publish(0).wait()
        signal_engine(signal.SIGSTOP)
        try:
            with pytest.raises(weightsync.EngineError):
                sync.publish(1).wait()
            models.train_step(model, optimizer, 1, "cuda")
            free_some_memory()
        finally:
            signal_engine(signal.SIGCONT)
        weights["w"].fill_(2)
        sync.publish(2).wait()  # over a fresh communicator
        assert_plain_engine_has(2)

        signal_engine(signal.SIGSTOP)
        if dist.get_rank() == 0:
            threading.Timer(2, os.kill, (pid, signal.SIGKILL)).start()
        with pytest.raises(weightsync.EngineError):
            sync.publish(3).wait()
        models.train_step(model, optimizer, 2, "cuda")
        torch.cuda.synchronize()


_SWAPS = itertools.cycle([None, None, "in_place"])
CASES = {
    f"{wrapping}-{'lora' if lora else 'full'}-{transport}": functools.partial(
        check, wrapping, lora, transport, next(_SWAPS)
    )
    for wrapping, lora, transport in [
        *itertools.product(["fsdp2", "fsdp1"], [True, False], ["nccl", "cuda_ipc"]),
        ("fsdp1_flat", True, "tcp"),
        ("fsdp2", True, "shm"),
        ("ddp", True, "auto"),
        *itertools.product(OFFLOADED, [True], ["auto"]),
    ]
} | {
    case.__name__: case
    for case in (
        the_host_does_not_wait_for_the_gpu,
        nan_on_one_rank_is_refused_on_all,
        a_trainer_may_wait_for_its_gpu_before_the_commit,
        training_survives_an_engine_that_hangs_and_then_dies,  # last, as it ends the engine
    )
}


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(case):
    ranks.assert_passes(__name__, 2, case)
