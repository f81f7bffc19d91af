"""Compares the fused LoRA kernel with ATen, on all of the model's projections and one thread."""

import time
from collections.abc import Callable

import torch

from weightsync import Error, _native
from weightsync._commands.bench.rounds import medians
from weightsync._commands.bench.tables import ms, row, table
from weightsync._commands.bench.workload import is_close, llama
from weightsync._model.tensors import view_of

_SCALE = 2.0


@torch.no_grad()
def measure(tiny: bool, rank: int, rounds: int) -> tuple[float, float]:
    """Returns the median seconds of ATen and of the kernel, which also checks and digests."""
    torch.set_num_threads(1)
    layers = llama(tiny, torch.float32).model.layers
    weights = [p.detach() for p in layers.parameters() if p.dim() == 2]
    lefts = [torch.randn(len(w), rank) / rank for w in weights]
    rights = [torch.randn(rank, w.shape[1]) / rank for w in weights]
    outs = [torch.zeros_like(w, dtype=torch.bfloat16) for w in weights]
    scratch = {w.shape: torch.zeros_like(w) for w in weights}
    jobs = list(zip(weights, outs, lefts, rights, strict=True))
    views = [[view_of(tensor, "a tensor") for tensor in job] for job in jobs]
    fastest = _native.instruction_sets()[0]

    def by_aten() -> None:
        for weight, out, left, right in jobs:
            out.copy_(torch.addmm(weight, left, right, alpha=_SCALE, out=scratch[weight.shape]))

    def fused() -> None:
        for weight, out, left, right in views:
            _native.capture(weight, out, (left, right), _SCALE, fastest)

    by_aten()
    expected = [out.clone() for out in outs]
    for out in outs:
        out.zero_()
    fused()
    if not all(map(is_close, outs, expected)):
        raise Error("the kernel and ATen disagree")
    theirs, ours = medians((lambda: _timed(by_aten), lambda: _timed(fused)), rounds)
    return theirs, ours


def _timed(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run(tiny: bool, rounds: int) -> None:
    table("Merging LoRA and casting, on one thread", "rank", "ATen", "fused kernel", "faster")
    for rank in (16, 128):
        theirs, ours = measure(tiny, rank, rounds)
        row(rank, ms(theirs), ms(ours), f"{theirs / ours:.1f}x")
