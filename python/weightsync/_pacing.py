"""What the callbacks for trainers share."""

import inspect
from typing import Any

import torch

from weightsync._errors import Error
from weightsync._publisher import Publisher


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """A misspelt option is refused now, and not when training has begun."""
    try:
        inspect.signature(Publisher).bind(None, **options)
    except TypeError as error:
        raise Error(f"the options are a Publisher's, which {error}") from None
    return options


class Pacer:
    """Publishes as training begins, every so many steps, and as it ends."""

    def __init__(self, every: int, wait: bool, options: dict[str, Any]) -> None:
        if type(every) is not int or every < 1:
            raise Error(f"every must be a whole number of steps from 1, not {every!r}")
        self._every, self._waits, self._options = every, wait, checked_options(options)
        self._publisher: Publisher | None = None
        self._last = 0

    def begin(self, model: torch.nn.Module, step: int) -> None:
        self.abandon()
        self._publisher = Publisher(model, **self._options)
        self._publish(step)

    def reach(self, step: int) -> None:
        if step // self._every > self._last // self._every:
            self._publish(step)

    def end(self, step: int, has_changed: bool = False) -> None:
        if self._publisher is None:
            return
        with self._publisher:
            if has_changed or step != self._last:
                self._publish(step)
        self._publisher = None

    def abandon(self) -> None:
        """With no collective, as the other ranks may not be coming."""
        if self._publisher is not None:
            self._publisher._abandon()
        self._publisher = None

    def _publish(self, step: int) -> None:
        assert self._publisher is not None
        update, self._last = self._publisher.publish(step), step
        if self._waits:
            update.wait("serving")
