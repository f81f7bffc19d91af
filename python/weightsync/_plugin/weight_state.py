"""What a worker's weights are, as far as the plugin knows."""

import dataclasses
import threading
from typing import Any, Protocol

from weightsync._errors import EngineError


class Loadable(Protocol):
    """A verified version, or this worker's part of one."""

    def load_into(self, model: Any) -> None: ...
    def unmap(self) -> None: ...


@dataclasses.dataclass
class WeightState:
    """Shared by the worker's own thread and the receiver's threads.

    `lock` is held while the weights are written, put to sleep or hashed, and to drop `current`.
    """

    engine: str  # its name, for errors
    why_no_unnamed_adapter: str
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    staged: Loadable | None = None
    current: Loadable | None = None
    """A copy of the version that the engine should hold. The next version may take its memory."""
    have_a_version: bool = False
    asleep: set[str] = dataclasses.field(default_factory=set)  # the engine's tags of memory
    are_stale: bool = False  # dropped in a sleep, or older than the current version
    are_external: bool = False  # loaded by other means
    have_an_adapter: bool = False

    @property
    def are_asleep(self) -> bool:
        return "weights" in self.asleep

    def take_staged(self) -> None:
        """Makes the staged version the one that the engine should hold. Call it under `lock`."""
        if self.staged is None:
            raise EngineError("the version is no longer staged")
        self.current, self.have_a_version, self.are_stale = self.staged, True, True

    def note_other_weights(self) -> None:
        self.current, self.have_a_version, self.are_external = None, False, True
