"""The state of random number generators."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch


def of_this_process(gpus: Iterable[int]) -> dict[str, Any]:
    """Returns the state of the global generators. `gpus` are the GPUs that the model is on."""
    state = {"python": random.getstate(), "torch": bytes(torch.get_rng_state().tolist())}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state(legacy=False)
    if torch.cuda.is_initialized():
        state["cuda"] = [bytes(torch.cuda.get_rng_state(i).tolist()) for i in _in_order(gpus)]
    return state


def restore(state: dict[str, Any], gpus: Iterable[int]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
    if "numpy" in state:
        with contextlib.suppress(ImportError):
            import numpy

            numpy.random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        for gpu, saved in zip(_in_order(gpus), state["cuda"], strict=False):
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8), gpu)


def _in_order(gpus: Iterable[int]) -> list[int]:
    """Lists the GPUs to save. States are matched by position, as device numbers may change."""
    return list(dict.fromkeys([*sorted(gpus), torch.cuda.current_device()]))


def access_to(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """Returns the getter and setter of a generator's state, or None if `value` is no generator."""
    numpy = sys.modules.get("numpy.random")
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    if isinstance(value, torch.Generator) or (numpy and isinstance(value, numpy.RandomState)):
        return value.get_state, value.set_state
    if numpy and isinstance(value, numpy.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return None
