"""The context manager that `Receiver.pin` returns."""

import asyncio
import contextvars
import time

from weightsync import _native
from weightsync._errors import EngineError, Error

_WAIT_SECONDS = 0.1  # between checks for Ctrl-C
_POLL = 0.001
_TIMEOUT = 600  # how long a pin waits for a swap that shows no sign of life

_entered: contextvars.ContextVar[tuple["Pin", ...]] = contextvars.ContextVar("pins", default=())


class Pin:
    """Keeps the weights unchanged inside `with` or `async with`, and gives their step."""

    def __init__(self, receiver: _native.Receiver) -> None:
        self._receiver = receiver
        self._deadline = 0.0
        self._held: _native.Pin | None = None

    def __enter__(self) -> int | None:
        # Pins nest by thread here. If this call blocked behind a swap while another task on this
        # thread held a pin, that task could never release it.
        nesting = self._begin(_native.Nesting.BY_THREAD)
        held = self._receiver.pin(nesting, 0)
        while held is None:
            self._check_deadline()
            held = self._receiver.pin(nesting, _WAIT_SECONDS)
        return self._hold(held)

    async def __aenter__(self) -> int | None:
        nesting = self._begin(_native.Nesting.OUTERMOST)
        while (held := self._receiver.pin(nesting, 0)) is None:
            self._check_deadline()
            await asyncio.sleep(_POLL)
        return self._hold(held)

    def __exit__(self, *_: object) -> None:
        if self._held is not None:
            self._held.release()
            self._held = None

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()

    def _begin(self, otherwise: _native.Nesting) -> _native.Nesting:
        if self._held is not None:
            raise Error("this pin is in use. Call pin() again for each `with`")
        self._deadline = time.monotonic() + _TIMEOUT
        inside = any(pin._held and pin._receiver is self._receiver for pin in _entered.get())
        return _native.Nesting.NESTED if inside else otherwise

    def _check_deadline(self) -> None:
        if self._receiver.has_live_swap():
            self._deadline = time.monotonic() + _TIMEOUT
        elif time.monotonic() > self._deadline:
            raise EngineError(f"a swap has kept the weights for over {_TIMEOUT} s")

    def _hold(self, held: _native.Pin) -> int | None:
        # The variable is never reset, as a generator may exit its pin in a different context from
        # the one in which it entered it.
        _entered.set((*(pin for pin in _entered.get() if pin._held), self))
        self._held = held
        return version.step if (version := held.version()) else None
