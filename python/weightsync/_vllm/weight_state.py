"""What a vLLM worker's weights are, as far as the plugin knows."""

import dataclasses
import threading
from typing import Any, Protocol


class Loadable(Protocol):
    """A verified version, or this worker's part of one."""

    def load_into(self, model: Any) -> None: ...
    def unmap(self) -> None: ...


@dataclasses.dataclass
class WeightState:
    """Shared by the worker's own thread and the receiver's threads.

    `lock` is held while the weights are written, put to sleep or hashed, and to drop `current`.
    """

    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    staged: Loadable | None = None
    current: Loadable | None = None
    """A copy of the version that vLLM should hold. The next version may take its memory."""
    have_a_version: bool = False
    asleep: set[str] = dataclasses.field(default_factory=set)  # vLLM's tags
    are_stale: bool = False  # dropped in a sleep, or older than the current version
    are_external: bool = False  # loaded by other means
    have_an_adapter: bool = False

    @property
    def are_asleep(self) -> bool:
        return "weights" in self.asleep
