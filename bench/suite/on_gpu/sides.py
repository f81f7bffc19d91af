"""The benchmark's two processes. A method that both have is called on both at once."""

import os
import time
from collections.abc import Callable
from multiprocessing.connection import Client, Listener
from typing import Any

import peft
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import reduce_tensor

from suite.on_gpu import workload
from weightsync import Publisher, Receiver

_BUSY_CYCLES = 200_000_000  # about 100 ms


class _Side:
    _rank: int

    def __init__(self, tiny: bool, folder: str) -> None:
        self._tiny = tiny
        self._folder = folder
        self._model: Any = None
        # NCCL lets two ranks share a GPU only if they seem to be on different hosts.
        if torch.cuda.device_count() == 1:
            os.environ["NCCL_HOSTID"] = f"side{self._rank}"
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")

    def _build(self, layers: int, dtype: torch.dtype) -> None:
        self._model = None
        torch.cuda.empty_cache()
        self._model = workload.llama(self._tiny, layers, dtype)

    def checksums(self) -> list[int]:
        return workload.checksums(self._model)

    def connect_bare(self) -> None:
        store = dist.FileStore(os.path.join(self._folder, "store"), 2)
        options = dist.ProcessGroupNCCL.Options()
        self._group: Any = dist.ProcessGroupNCCL(store, self._rank, 2, options)
        self._flat = torch.randn(self._model.num_parameters(), dtype=torch.bfloat16, device="cuda")
        self.bare()

    def bare(self) -> float:
        move = self._group.recv if self._rank else self._group.send
        return _seconds(lambda: move([self._flat], 1 - self._rank, 0).wait())


class Engine(_Side):
    _rank = 1

    def __init__(self, tiny: bool, folder: str) -> None:
        super().__init__(tiny, folder)
        self._receiver: Receiver | None = None
        self._listener = Listener(os.path.join(folder, "loop"))

    def serve(self, layers: int) -> str | None:
        if self._receiver:
            self._receiver.close()
            self._listener.close()
            self._receiver = None
            torch.cuda.set_device(torch.cuda.device_count() - 1)  # for tcp and nccl
        self._build(layers, torch.bfloat16)
        self._receiver = Receiver(self._model, listen="127.0.0.1:0")
        return self._receiver.url

    def device_copies(self, size: int, rounds: int) -> list[float]:
        """Times copies of `size` bytes, in eight parts, as the GPU has little free memory."""
        one, other = (torch.zeros(size // 8, dtype=torch.uint8, device="cuda") for _ in range(2))
        return [_on_stream(lambda: [other.copy_(one) for _ in range(8)])[0] for _ in range(rounds)]

    def connect_loop(self) -> None:
        self._trainer = self._listener.accept()

    @torch.no_grad()
    def loop(self) -> None:
        for parameter in self._model.parameters():
            rebuild, handle = self._trainer.recv()
            parameter.copy_(rebuild(*handle))
            torch.cuda.synchronize()
            self._trainer.send(None)


class Trainer(_Side):
    _rank = 0

    def hardware(self) -> str:
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, NCCL {nccl}"

    def bandwidths(
        self, source: torch.dtype, target: torch.dtype, rank: int, rounds: int
    ) -> list[tuple[float, ...]]:
        """Measures eight layers. If `rank` is not 0, every projection has a LoRA."""
        model = workload.llama(self._tiny, 8, source).model.layers
        elements = sum(parameter.numel() for parameter in model.parameters())
        if rank:
            names = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
            lora = peft.LoraConfig(r=rank, target_modules=names, init_lora_weights=False)
            with torch.device("cuda"):
                model = peft.get_peft_model(model, lora)
        moved = elements * (source.itemsize + target.itemsize)
        one, other = (torch.randn(moved // 8, device="cuda") for _ in range(2))
        with Publisher(model, dtype=target) as publisher:
            ways = (lambda: publisher.publish(0), lambda: other.copy_(one))
            return [tuple(moved / _on_stream(way)[0] for way in ways) for _ in range(rounds)]

    def connect(self, layers: int, url: str, transport: str, delta: Any = "auto") -> int:
        """Returns the bytes of one version."""
        self._build(layers, torch.float32)
        self._publisher = Publisher(self._model, engines=[url], transport=transport, delta=delta)
        return self._publisher.publish(0).wait().bytes_sent

    def close(self) -> None:
        self._publisher.close()
        del self._publisher

    @torch.no_grad()
    def change(self) -> None:
        for parameter in self._model.parameters():
            parameter.normal_(std=0.02)
        torch.cuda.synchronize()

    @torch.no_grad()
    def change_a_hundredth(self) -> None:
        for parameter in self._model.parameters():
            parameter.mul_(torch.where(torch.rand_like(parameter) < 0.01, 1.01, 1.0))
        torch.cuda.synchronize()

    def publish(self) -> tuple[float, float]:
        """Returns the time until serving, and the engine's pause."""
        start = time.perf_counter()
        report = self._publisher.publish(0).wait()
        return time.perf_counter() - start, report.engines[0].pause_seconds

    def hold_ups(self) -> tuple[float, float]:
        updates = []
        times = _on_stream(lambda: updates.append(self._publisher.publish(0)))
        updates[0].wait()
        return times

    def captures_alone(self, layers: int, rounds: int) -> list[float]:
        self._build(layers, torch.float32)
        with Publisher(self._model, dtype=torch.bfloat16) as publisher:
            return [_on_stream(lambda: publisher.publish(0))[0] for _ in range(rounds)]

    def connect_loop(self) -> None:
        self._engine = Client(os.path.join(self._folder, "loop"))

    @torch.no_grad()
    def loop(self) -> float:
        """Times the usual colocated sync by CUDA IPC, over a bare socket instead of HTTP."""

        def send_all() -> None:
            for parameter in self._model.parameters():
                cast = parameter.bfloat16()
                self._engine.send(reduce_tensor(cast))
                self._engine.recv()

        return _seconds(send_all)


def _seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _on_stream(step: Callable[[], object]) -> tuple[float, float]:
    """Returns how long `step` delays a busy stream, and how long it blocks the host."""
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_BUSY_CYCLES)
    before.record()
    start = time.perf_counter()
    step()
    host = time.perf_counter() - start
    after.record()
    after.synchronize()
    return before.elapsed_time(after) / 1e3, host
