"""Compares a publish from ZeRO-3 or Megatron with one from FSDP2, and with a gather and a send.

torchrun starts it on two ranks. Rank 1 also holds the engine.
"""

import argparse
import contextlib
import functools
import importlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import weightsync
from suite import memory
from weightsync._commands.bench.rounds import medians
from weightsync._commands.bench.tables import mb, ms, row, table

VOCABULARY, HIDDEN, INNER, LAYERS, HEADS, GROUPS = 49152, 512, 1536, 30, 8, 4
Gather = Callable[[], Iterator[torch.Tensor]]


def llama() -> Any:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def with_fsdp2() -> Any:
    model, mesh = llama(), init_device_mesh("cpu", (2,))
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    return model


@contextlib.contextmanager
def with_deepspeed(on_cpu: Any) -> Iterator[tuple[Any, Gather]]:
    """Its own way is that of TRL and OpenRLHF, which gather one parameter at a time."""
    defaults = {"stage3_param_persistence_threshold": 100_000, "sub_group_size": 10**9}
    engine = on_cpu.engine_for(llama(), 3, "bf16", **defaults)

    def gather() -> Iterator[torch.Tensor]:
        for parameter in engine.module.parameters():
            with importlib.import_module("deepspeed").zero.GatheredParameters([parameter]):
                yield parameter.data

    yield engine, gather


@contextlib.contextmanager
def with_megatron(on_cpu: Any) -> Iterator[tuple[Any, Gather]]:
    """Its own way gathers each tensor as a bridge does, but does not take any tensor apart."""
    settings = {
        "num_layers": LAYERS,
        "hidden_size": HIDDEN,
        "ffn_hidden_size": INNER,
        "num_attention_heads": HEADS,
        "num_query_groups": GROUPS,
    }
    with on_cpu.chunks_of("llama", tp=2, vocab_size=VOCABULARY, settings=settings) as (model,):

        def gather() -> Iterator[torch.Tensor]:
            for parameter in model.parameters():
                if not getattr(parameter, "tensor_model_parallel", False):
                    yield parameter.data
                    continue
                parts = [torch.empty_like(parameter) for _ in range(2)]
                dist.all_gather(parts, parameter.data)
                yield torch.cat(parts, parameter.partition_dim)

        yield model.bfloat16(), gather


def timed(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


def gather_and_send(gather: Gather, loaded: torch.Tensor) -> None:
    for tensor in gather():
        dist.broadcast(tensor, 0)
        if dist.get_rank() == 1:
            loaded[: tensor.numel()].copy_(tensor.view(-1))


def publish(publisher: weightsync.Publisher) -> None:
    publisher.publish(1).wait()


def compare(model: Any, fsdp2: Any, gather: Gather, transport: str, rounds: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        ways, peaks = [], []
        for each in (model, fsdp2):
            urls: list[Any] = [None]
            if dist.get_rank() == 1:
                urls = [stack.enter_context(weightsync.Receiver(llama(), listen="127.0.0.1:0")).url]
            dist.broadcast_object_list(urls, 1)
            before = memory.baseline()
            options: Any = {"engines": urls, "transport": transport, "delta": False}
            publisher = stack.enter_context(weightsync.Publisher(each, **options))
            ways.append(functools.partial(publish, publisher))
            for _ in range(3):
                publish(publisher)
            peaks.append(memory.peak() - before)
        loaded = torch.zeros(VOCABULARY * HIDDEN, dtype=torch.bfloat16)
        ways.append(functools.partial(gather_and_send, gather, loaded))
        ours, usual, own = medians([functools.partial(timed, way) for way in ways], rounds)
    ratios = f"{ours / usual:.2f}", f"{own / ours:.1f}x"
    return [transport, ms(ours), ms(usual), ms(own), *ratios, *map(mb, peaks)]


def main(framework: str, rounds: int) -> None:
    on_cpu = importlib.import_module(f"{framework}_on_cpu")
    dist.init_process_group(on_cpu.set_up_rank())
    fsdp2 = with_fsdp2()
    with (with_deepspeed if framework == "deepspeed" else with_megatron)(on_cpu) as (model, gather):
        rows = [compare(model, fsdp2, gather, each, rounds) for each in ("shm", "tcp")]
    if dist.get_rank() == 0:
        share = mb(sum(each.numel() for each in fsdp2.parameters()))  # half of two bytes each
        times = "a sync", "with FSDP2", "gather and send", "of FSDP2's", "speedup"
        title = f"{framework}. A rank's share is {share}"
        table(title, "transport", *times, "rank 0's extra memory", "with FSDP2")
        for each in rows:
            row(*each)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=("deepspeed", "megatron"))
    parser.add_argument("--rounds", type=int, default=11)
    main(**vars(parser.parse_args()))
