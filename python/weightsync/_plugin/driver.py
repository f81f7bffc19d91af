"""The interface through which worker 0 controls its engine's server."""

import abc
from collections.abc import Callable
from typing import Any

from weightsync._engine.loaders import StagedVersion
from weightsync._native import Deadline, InFlight
from weightsync._plugin.receivers import Opening

LOAD_SECONDS = 600  # a load that has begun should finish, even if the trainer has given up


class Driver(abc.ABC):
    """Worker 0 drives each swap, so a trainer that dies never leaves the engine paused.

    Only `note_trainer` runs on the worker's own thread. The other methods may wait for that thread.
    """

    engine: str  # its name, for errors
    weights_invalid = False
    """A load has begun and not succeeded. The engine stays paused until one does."""

    @abc.abstractmethod
    def note_trainer(self, request: dict[str, Any]) -> None:
        """Gets the `listen` request of a trainer or a push."""

    @abc.abstractmethod
    def count_workers(self) -> int: ...

    @abc.abstractmethod
    def host_address(self) -> str:
        """The address at which the other workers reach worker 0's host."""

    @abc.abstractmethod
    def require_one_host(self) -> None: ...

    @abc.abstractmethod
    def open_receivers(self, opening: Opening) -> None:
        """Tells the other workers to open their receivers, and does not wait for that."""

    @abc.abstractmethod
    def pause(self, in_flight: InFlight, deadline: Deadline) -> None: ...

    @abc.abstractmethod
    def load(self, step: int, seconds: float, before: Callable[[], None]) -> None:
        """Calls `before`, and returns once all workers have loaded the staged version."""

    @abc.abstractmethod
    def resume(self) -> None:
        """Ends this driver's own pause, if there is one and the weights are valid."""

    @abc.abstractmethod
    def check_adapter(self, name: str) -> None:
        """Raises if the engine cannot serve an adapter under that name."""

    @abc.abstractmethod
    def stage_adapter(self, name: str, version: StagedVersion) -> None: ...

    @abc.abstractmethod
    def commit_adapter(self, name: str, aborts: bool) -> None: ...

    @abc.abstractmethod
    def withdraw_adapter(self, name: str) -> None:
        """Stops serving it, and aborts its requests."""
