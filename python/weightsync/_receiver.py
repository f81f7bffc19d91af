import atexit
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import torch

from weightsync import _forks, _native
from weightsync._errors import Error, seconds
from weightsync._pin import Pin
from weightsync._slots import Slots, load_rules

Reply = tuple[int, str | Iterator[str]]  # the status, and JSON text or server-sent events

# How long a pin waits for a swap, beyond the swap's own wait for older pins.
_PIN_SECONDS = 600

# A receiver goes on until it is closed, whether or not its creator keeps it.
_open: set["Receiver"] = set()
_hook = threading.local()


class Receiver:
    """Takes whole, verified versions into a model while it serves.

    docs/api.md describes the options.
    """

    # For `weightsync serve`, which shares the port.
    _routes: Callable[[str, bytes, bytes], Reply | None] | None = None
    _forked = False

    def __init__(
        self,
        model: torch.nn.Module | Mapping[str, torch.Tensor],
        *,
        listen: str | None = "127.0.0.1:8001",
        data_port: int = 0,
        token: str | None = None,
        insecure: bool = False,
        swap: Literal["flip", "copy", "in_place"] | None = None,
        swap_timeout: float = 30,
        on_commit: Callable[[int], object] | None = None,
    ) -> None:
        if not (listen is None or isinstance(listen, str)):
            raise Error(f"listen must be an address such as '127.0.0.1:8001', not {listen!r}")
        if type(data_port) is not int or not 0 <= data_port <= 65535:
            raise Error(f"data_port must be a whole number from 0 to 65535, not {data_port!r}")
        if not isinstance(insecure, bool):  # the text "false" must not open the engine
            raise Error(f"insecure must be True or False, not a {type(insecure).__name__}")
        if not (on_commit is None or callable(on_commit)):
            raise Error(f"on_commit must be a function of the step, not {on_commit!r}")
        self._swap_timeout = seconds("swap_timeout", swap_timeout)
        slots = Slots(model)
        if swap is None:
            swap = "flip" if slots.on_cpu and isinstance(model, torch.nn.Module) else "copy"
        if swap in ("copy", "in_place"):
            slots.will_be_written()
        prefix, ignored = load_rules(slots.root)
        self._native = _native.Receiver(
            manifest=slots.manifest,
            slots=slots,
            swap=str(swap),
            swap_timeout=self._swap_timeout,
            prefix=prefix,
            ignored=ignored,
            listen=listen,
            data_port=data_port,
            token=token,
            insecure=insecure,
            on_commit=None if on_commit is None else _marked(on_commit),
            routes=self._routes,
        )
        _forks.guard(self)
        _open.add(self)

    @property
    def url(self) -> str | None:
        """None if it does not listen."""
        return self._native.url

    @property
    def version(self) -> int | None:
        """The step being served, or None before the first."""
        return self._native.version()[0]

    @property
    def version_id(self) -> str | None:
        """Unlike a step, it never repeats."""
        return self._native.version()[1]

    def pin(self) -> Pin:
        """`with receiver.pin() as version:` holds the weights still. `async with` works too."""
        _forks.require_unforked(self)
        return Pin(self._native, self._swap_timeout + _PIN_SECONDS)

    def close(self) -> None:
        """Stops taking versions. The model keeps the one that it has."""
        if getattr(_hook, "is_running", False):
            raise Error("close waits for the commit, so on_commit must leave it to another thread")
        _open.discard(self)
        if not self._forked:
            self._native.close()

    def __enter__(self) -> "Receiver":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _marked(on_commit: Callable[[int], object]) -> Callable[[int], None]:
    def hook(step: int) -> None:
        _hook.is_running = True
        try:
            on_commit(step)
        finally:
            _hook.is_running = False

    return hook


@atexit.register
def _close_all() -> None:
    # Our threads call into Python, so they must end before it does.
    for receiver in list(_open):
        receiver.close()
