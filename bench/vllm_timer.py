"""An extension of vLLM's worker, which times its loader."""

import time
from typing import Any

import torch
from safetensors.torch import load_file


class Timer:
    def seconds_to_load(self: Any, file: str) -> list[float]:
        """Times the loader on tensors that are already in memory."""
        tensors = [(name, tensor.clone()) for name, tensor in load_file(file).items()]
        start = time.perf_counter()
        self.reload_weights(weights_iterator=iter(tensors))
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return [time.perf_counter() - start]
