"""The loaders of an engine in which each worker receives its own slices."""

from collections.abc import Callable

from weightsync._engine.loaders import Loader, StagedVersion
from weightsync._errors import EngineError
from weightsync._native import Deadline, InFlight, Pages, TensorView
from weightsync._plugin.served_base import ServedBase
from weightsync._plugin.weight_state import WeightState
from weightsync._plugin.worker_plan import WorkerPlan


class SliceLoader(Loader):
    """Stages a worker's slices. The worker's own thread loads them, when worker 0 tells it to."""

    may_take_free_memory = False
    shows_served = True

    def __init__(self, plan: WorkerPlan, weights: WeightState, reserved: Pages | None) -> None:
        super().__init__(plan.manifest)
        self.regions, self.gpu, self.reserved = plan.regions, plan.gpu, reserved
        self._plan, self._weights = plan, weights

    def before_staging(self) -> None:
        """Gives the last version's buffer to the next, unless waking up would need it."""
        with self._weights.lock:
            if not (self._weights.asleep and self._weights.are_stale):
                self._weights.current = None

    def stage(self, version: StagedVersion) -> None:
        if version.adapter is not None:
            raise EngineError(self._weights.why_no_unnamed_adapter)
        self._weights.staged = self._plan.prepare(version)

    def load(self, step: int, seconds: float) -> None:
        """Worker 0's `load` does not return until every worker has loaded."""

    def end(self) -> None:
        self._weights.staged = None

    def read_served(self, read: Callable[[list[TensorView]], None]) -> None:
        weights = self._weights
        with weights.lock:
            if weights.are_asleep or weights.are_stale:
                raise EngineError(
                    f"{weights.engine} is asleep or has released its memory, so its weights "
                    "cannot be hashed. Wake it first"
                )
            read(self._plan.served_views())


class FirstSliceLoader(SliceLoader):
    """Worker 0's loader, which also pauses and resumes the engine."""

    def __init__(
        self, plan: WorkerPlan, weights: WeightState, reserved: Pages | None, base: ServedBase
    ) -> None:
        super().__init__(plan, weights, reserved)
        self._base, self.config = base, base.config

    def pause(self, in_flight: InFlight, deadline: Deadline) -> None:
        self._base.driver.pause(in_flight, deadline)

    def load(self, step: int, seconds: float) -> None:
        self._base.load(self.digests, step, seconds)

    def end(self) -> None:
        self._base.driver.resume()
        super().end()
