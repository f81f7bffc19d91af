"""Stand-ins for a vLLM model's loader and for TRL's vLLM client."""

import threading

import torch

import models


class Engine:
    """It loads as vLLM's models do."""

    def __init__(self, build=models.llama):
        self.model, self.fails_at, self.threads = build(1), None, set()

    def load_weights(self, weights):
        state = self.model.state_dict()
        self.threads.add(threading.current_thread())
        for i, (name, tensor) in enumerate(weights):
            if i == self.fails_at:
                raise ValueError(f"no room for {name}")
            state[name].copy_(tensor)
        return set(state)


class NewClient:
    def __init__(self):
        self.taken, self.calls = {}, []

    def update_named_params(self, metadata, named_params):
        self.calls.append("update")
        for (name, dtype, shape), (its_name, tensor) in zip(metadata, named_params, strict=True):
            assert (name, getattr(torch, dtype), shape) == (its_name, tensor.dtype, [*tensor.shape])
            self.taken[name] = tensor

    def update_named_param(self, name, weights):
        raise AssertionError("each of these would be a whole round")

    def reset_prefix_cache(self):
        self.calls.append("reset")
