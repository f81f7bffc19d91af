"""The benchmark's engine process. It has a bf16 model for each way of syncing."""

import threading

import torch

from weightsync._commands.bench import loop, memory
from weightsync._commands.bench.workload import is_close, llama
from weightsync._engine.receiver import Receiver
from weightsync._errors import Error


class Engine:
    def __init__(self, tiny: bool) -> None:
        self._models = {way: llama(tiny, torch.bfloat16) for way in ("loop", "shm", "tcp")}
        self._receivers = {
            way: Receiver(self._models[way], listen="127.0.0.1:0") for way in ("shm", "tcp")
        }
        self._requests: list[threading.Thread] = []
        self._loaded = False

    def url(self, way: str) -> str | None:
        return self._receivers[way].url

    def listen_for_loop(self, store: str) -> int:
        return loop.listen(self._models["loop"], store)

    def resident(self) -> int:
        return memory.resident()

    def require_agreement(self) -> None:
        """A time counts only if all ways brought the same weights, to within a rounding."""
        expected = self._models["loop"].state_dict()
        for way in self._receivers:
            for name, tensor in self._models[way].state_dict().items():
                if not is_close(tensor, expected[name]):
                    raise Error(f"{name} differs between {way} and the loop")

    def start_requests(self, way: str, count: int) -> None:
        self._loaded = True
        self._requests = [threading.Thread(target=self._decode, args=[way]) for _ in range(count)]
        for thread in self._requests:
            thread.start()

    def stop_requests(self) -> None:
        self._loaded = False
        for thread in self._requests:
            thread.join()

    @torch.no_grad()
    def _decode(self, way: str) -> None:
        while self._loaded and threading.main_thread().is_alive():
            with self._receivers[way].pin():
                self._models[way](torch.tensor([[1]]))
