"""`weightsync serve`: a transformers model, a receiver and OpenAI's routes, on one port."""

import contextlib
import sys
import time
from typing import Any

import torch

from weightsync import _native
from weightsync._commands.pretrained import load_model, load_tokenizer
from weightsync._commands.serve.routes import Engine
from weightsync._engine.receiver import Receiver
from weightsync._errors import Error
from weightsync._remote.store import access_to_follow


def run(
    model: str,
    port: int,
    host: str,
    tokenizer: str | None,
    dtype: str,
    device: str,
    swap: Any,
    pin: str,
    follow: str | None,
    **access: Any,
) -> None:
    access["listen"] = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    Receiver({"probe": torch.zeros(1)}, **access).close()  # tests the options before the slow load
    if follow is not None:
        _native.require_readable(access_to_follow(follow))
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise Error(f"cannot use the device {device!r}: {str(error).splitlines()[0]}") from error
    loaded = load_model(model, dtype).to(device)
    try:
        loaded_tokenizer = load_tokenizer(tokenizer or model)
    except Error as error:
        if tokenizer:
            raise
        loaded_tokenizer = None
        print(
            f"weightsync: completions are off until --tokenizer is given: {error}", file=sys.stderr
        )
    engine = Engine(
        model,
        loaded,
        loaded_tokenizer,
        pins_tokens=pin == "token",
        swap=swap,
        follow=follow,
        **access,
    )
    with engine, contextlib.suppress(KeyboardInterrupt):
        print(f"Serving {model} at {engine.url}", flush=True)
        while True:
            # Sleep briefly, because a signal that lands on another thread does not end a sleep.
            time.sleep(0.2)
