"""The handle that `publish` and `save` return, and its reports."""

import dataclasses
import math
import os
import re
import time
from pathlib import Path
from typing import Literal

from weightsync import _native
from weightsync._errors import Error, WaitTimeout

_UNTIL = ("serving", "saved", "stored", "all")
_WAIT_SECONDS = 0.1  # between checks for Ctrl-C


@dataclasses.dataclass(frozen=True)
class EngineReport:
    name: str
    """The engine's URL, or for an in-process receiver, a name that gives its rank."""
    transport: str
    bytes_sent: int
    """The payload bytes that the trainer has sent to it, without those from another engine."""
    pause_seconds: float
    """How long new pins were blocked, after the open pins had ended."""
    notes: tuple[str, ...] = ()
    """Any fallbacks to a slower path, and their reasons."""
    backend: str | None = None
    """For `rdma`: NIXL's backend and its devices, such as "UCX on mlx5_0"."""
    source: str | None = None
    """The name of the engine that has passed the version on to this one, if any."""


@dataclasses.dataclass(frozen=True)
class Report:
    step: int
    version_id: str
    seconds: float
    """The time from the call until the event that `wait` waited for."""
    capture_seconds: float
    """The time from the call until training could continue."""
    bytes_sent: int
    """The payload bytes that have left the trainer, summed over all ranks and engines."""
    engines: tuple[EngineReport, ...]
    checkpoint: Path | None
    phases: dict[str, float] = dataclasses.field(default_factory=dict, hash=False)
    """The seconds spent in each phase: wait, connect, capture, stage, commit, save and store."""
    left_behind: dict[str, str] = dataclasses.field(default_factory=dict, hash=False)
    """Maps the name of each engine that has not taken the version to the reason."""
    skipped: bool = False
    """Whether a newer version replaced this version before it was sent."""
    stored: Literal["anchor", "delta"] | None = None
    """What the version is in the store, once it is there."""
    bytes_stored: int = 0

    def metrics(self) -> dict[str, float]:
        """Returns the report as flat numbers for an experiment tracker."""
        pause = max((engine.pause_seconds for engine in self.engines), default=0.0)
        numbers = {
            "seconds": self.seconds,
            "capture_seconds": self.capture_seconds,
            "pause_seconds": pause,
            "bytes_sent": self.bytes_sent,
            "engines": len(self.engines),
            "left_behind": len(self.left_behind),
            "skipped": int(self.skipped),
        }
        if self.stored:
            numbers["bytes_stored"] = self.bytes_stored
        numbers |= {f"phase/{name}_seconds": seconds for name, seconds in self.phases.items()}
        for engine in self.engines:
            # Trackers allow few characters in a key.
            name = re.sub(r"[^\w-]+", "_", engine.name.split("://")[-1], flags=re.ASCII).strip("_")
            numbers[f"engine/{name}/bytes_sent"] = engine.bytes_sent
            numbers[f"engine/{name}/pause_seconds"] = engine.pause_seconds
        return {f"weightsync/{key}": number for key, number in numbers.items()}


class Update:
    """A publish or save in progress. Its methods are thread-safe, and are not collectives."""

    def __init__(self, native: _native.Update) -> None:
        self._native = native

    def done(self) -> bool:
        """Whether delivery, saving and storing have all ended, successfully or not."""
        return self._native.done()

    def wait(
        self,
        until: Literal["all", "serving", "saved", "stored"] = "all",
        *,
        timeout: float | None = None,
    ) -> Report:
        """Waits until the version is serving, saved, stored, or all three, and raises a failure.

        The work has its own deadlines. If `timeout` runs out first, this raises an error that is
        also a `TimeoutError`, and the work continues.
        """
        if until not in _UNTIL:
            raise Error(f"until must be 'all', 'serving', 'saved' or 'stored', not {until!r}")
        if timeout is not None and not timeout >= 0:
            raise Error(f"timeout must be a number of seconds, not {timeout!r}")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        wait, part = self._native.wait, _native.Until[until.upper()]
        while not (found := wait(part, min(_WAIT_SECONDS, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                raise WaitTimeout(f"the update is still in progress after {timeout:g} s")
        reports = engine_reports(found.engines)
        parts = found.serving_seconds, found.saved_seconds, found.stored_seconds
        ends = [end for part, end in zip(_UNTIL, parts, strict=False) if until in (part, "all")]
        return Report(
            step=found.step,
            version_id=found.version_id,
            seconds=max(found.capture_seconds, *ends),
            capture_seconds=found.capture_seconds,
            bytes_sent=sum(engine.bytes_sent for engine in reports),
            engines=reports,
            checkpoint=Path(os.fsdecode(found.checkpoint)) if found.checkpoint else None,
            phases=found.phases,
            left_behind=found.left_behind,
            skipped=found.skipped,
            stored=found.stored or None,
            bytes_stored=found.bytes_stored,
        )


def engine_reports(engines: list[_native.EngineReport]) -> tuple[EngineReport, ...]:
    return tuple(
        EngineReport(
            e.name,
            e.transport,
            e.bytes_sent,
            e.pause_seconds,
            tuple(e.notes),
            e.backend or None,
            e.source or None,
        )
        for e in engines
    )
