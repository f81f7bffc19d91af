"""`weightsync bench --gpu`. docs/performance.md has the method and the figures."""

import functools
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from suite.on_gpu.sides import Engine, Trainer
from weightsync import Error
from weightsync._commands import workers
from weightsync._commands.bench.rounds import WARM_UP
from weightsync._commands.bench.tables import ms, row, table
from weightsync._commands.workers import Workers

_KERNELS = (
    ("fp32 to bf16", torch.float32, torch.bfloat16, 0),
    ("fp32 to fp16", torch.float32, torch.float16, 0),
    ("bf16 to bf16", torch.bfloat16, torch.bfloat16, 0),
    ("LoRA r=16, fp32 to bf16", torch.float32, torch.bfloat16, 16),
    ("LoRA r=16, bf16 to bf16", torch.bfloat16, torch.bfloat16, 16),
    ("LoRA r=64, bf16 to bf16", torch.bfloat16, torch.bfloat16, 64),
)


def run(rounds: int, tiny: bool, only_kernels: bool) -> None:
    if not torch.cuda.is_available():
        raise Error("torch finds no GPU")
    with (
        tempfile.TemporaryDirectory() as folder,
        workers.start(functools.partial(Engine, tiny, folder), 1) as engine,
        workers.start(functools.partial(Trainer, tiny, folder), 1) as trainer,
    ):
        print(f"{trainer.call('hardware')[0]}. Medians of {rounds} interleaved rounds.")
        _kernels(trainer, rounds)
        if only_kernels:
            return
        _cuda_ipc(trainer, engine, rounds)
        _delta(trainer, engine, rounds)
        _nccl(trainer, engine, rounds)


def _medians(samples: Sequence[tuple[float, ...]]) -> list[float]:
    return [statistics.median(column) for column in zip(*samples[WARM_UP:], strict=True)]


def _together(trainer: Workers, engine: Workers, method: str) -> float:
    """Calls `method` on both sides at once, and returns the time that the trainer measured."""
    pool = ThreadPoolExecutor(1)
    served = pool.submit(engine.call, method)
    # Do not wait: if the trainer fails, the engine's call ends only when its process does.
    pool.shutdown(wait=False)
    seconds: float = trainer.call(method)[0]
    served.result()
    return seconds


def _kernels(trainer: Workers, rounds: int) -> None:
    table("The capture, in bytes read and written", "pass", "bandwidth", "a copy's", "share")
    for name, source, target, rank in _KERNELS:
        ours, copy = _medians(trainer.call("bandwidths", source, target, rank, WARM_UP + rounds)[0])
        row(name, f"{ours / 1e9:.0f} GB/s", f"{copy / 1e9:.0f} GB/s", f"{ours / copy:.0%}")


def _cuda_ipc(trainer: Workers, engine: Workers, rounds: int) -> None:
    alone = statistics.median(trainer.call("captures_alone", 32, WARM_UP + rounds)[0][WARM_UP:])
    url = engine.call("serve", 32)[0]
    size = trainer.call("connect", 32, url, "cuda_ipc")[0]
    _together(trainer, engine, "connect_loop")
    samples = []
    for _ in range(WARM_UP + rounds):
        trainer.call("change")
        loop = _together(trainer, engine, "loop")
        trainer.call("change")
        serving, pause = trainer.call("publish")[0]
        _require_agreement(trainer, engine)
        samples.append((loop, serving, pause, *trainer.call("hold_ups")[0]))
    trainer.call("close")
    copy = statistics.median(engine.call("device_copies", size, WARM_UP + rounds)[0][WARM_UP:])
    loop, serving, pause, stream, host = _medians(samples)
    title = f"{size / 2e9:.2f} G parameters, from an fp32 trainer to a bf16 engine, over cuda_ipc"
    table(title, "what", "time")
    row("a per-tensor IPC loop", ms(loop))
    row("from publish until serving", f"{ms(serving)}, {loop / serving:.1f}x as fast")
    row("of which the engine pauses", f"{ms(pause)}, {pause / copy:.2f} times a device copy")
    row("the trainer's stream is held for", ms(stream))
    row("a capture with no engine holds it for", ms(alone))
    row("publish returns, behind 100 ms of queued work, in", ms(host))


def _delta(trainer: Workers, engine: Workers, rounds: int) -> None:
    url = engine.call("serve", 4)[0]
    times = []
    for delta in (False, True):
        trainer.call("connect", 4, url, "tcp", delta)
        samples = []
        for _ in range(WARM_UP + rounds):
            trainer.call("change_a_hundredth")
            samples.append(trainer.call("hold_ups")[0])
            _require_agreement(trainer, engine)
        trainer.call("close")
        times.append(_medians(samples)[0])
    table("A capture that finds a 1% delta", "a plain capture", "with the delta", "ratio")
    row(ms(times[0]), ms(times[1]), f"{times[1] / times[0]:.2f}")


def _nccl(trainer: Workers, engine: Workers, rounds: int) -> None:
    url = engine.call("serve", 1)[0]
    size = trainer.call("connect", 1, url, "nccl")[0]
    _together(trainer, engine, "connect_bare")
    samples = []
    for _ in range(WARM_UP + rounds):
        trainer.call("change")
        samples.append((_together(trainer, engine, "bare"), trainer.call("publish")[0][0]))
        _require_agreement(trainer, engine)
    trainer.call("close")
    bare, ours = _medians(samples)
    between = "two GPUs" if torch.cuda.device_count() > 1 else "one GPU, by loopback TCP"
    table(f"{size / 1e9:.2f} GB over nccl, on {between}", "one bare send", "until serving", "share")
    row(ms(bare), ms(ours), f"{bare / ours:.0%}")


def _require_agreement(trainer: Workers, engine: Workers) -> None:
    """Checks that the engine's weights equal the trainer's, as cast by torch."""
    if trainer.call("checksums") != engine.call("checksums"):
        raise Error("the engine's weights differ from the trainer's")
