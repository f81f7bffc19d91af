"""The benchmark's engine process. It has one bf16 model for each sync method."""

import torch

from weightsync._commands.bench import loop
from weightsync._commands.bench.workload import is_close, llama
from weightsync._engine.receiver import Receiver
from weightsync._errors import Error


class Engine:
    def __init__(self, tiny: bool) -> None:
        self._models = {way: llama(tiny, torch.bfloat16) for way in ("loop", "shm", "tcp")}
        self._receivers = {
            way: Receiver(self._models[way], listen="127.0.0.1:0") for way in ("shm", "tcp")
        }

    def url(self, way: str) -> str | None:
        return self._receivers[way].url

    def listen_for_loop(self, store: str) -> int:
        return loop.listen(self._models["loop"], store)

    def require_agreement(self) -> None:
        """Checks that all methods delivered the same weights, to within rounding."""
        expected = self._models["loop"].state_dict()
        for way in self._receivers:
            for name, tensor in self._models[way].state_dict().items():
                if not is_close(tensor, expected[name]):
                    raise Error(f"{name} differs between {way} and the loop")
