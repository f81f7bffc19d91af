"""The state of random number generators."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch


def of_this_process(cards: Iterable[int]) -> dict[str, Any]:
    """`cards` are those that the model is on."""
    state = {"python": random.getstate(), "torch": bytes(torch.get_rng_state().tolist())}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state(legacy=False)
    if torch.cuda.is_initialized():
        state["cuda"] = [bytes(torch.cuda.get_rng_state(i).tolist()) for i in _in_order(cards)]
    return state


def restore(state: dict[str, Any], cards: Iterable[int]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(torch.frombuffer(bytearray(state["torch"]), dtype=torch.uint8))
    if "numpy" in state:
        with contextlib.suppress(ImportError):
            import numpy

            numpy.random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        for card, saved in zip(_in_order(cards), state["cuda"], strict=False):
            torch.cuda.set_rng_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8), card)


def _in_order(cards: Iterable[int]) -> list[int]:
    """Their numbers may differ in the next run."""
    return list(dict.fromkeys([*sorted(cards), torch.cuda.current_device()]))


def access_to(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """The getter and the setter of its state, if it is a generator of the user's own."""
    numpy = sys.modules.get("numpy.random")
    if isinstance(value, random.Random):
        return value.getstate, value.setstate
    if isinstance(value, torch.Generator) or (numpy and isinstance(value, numpy.RandomState)):
        return value.get_state, value.set_state
    if numpy and isinstance(value, numpy.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return None
