"""The plugin's state in one of an engine's workers."""

from collections.abc import Callable
from typing import Any

from weightsync._background import in_background
from weightsync._engine.loaders import Loader
from weightsync._native import Pages
from weightsync._plugin import receivers
from weightsync._plugin.following import require_readable_store
from weightsync._plugin.ports import Ports
from weightsync._plugin.served_base import ServedBase
from weightsync._plugin.slice_loader import FirstSliceLoader, SliceLoader
from weightsync._plugin.weight_state import WeightState
from weightsync._plugin.worker_plan import WorkerPlan


class PluginWorker:
    """Opens and closes the worker's receivers. Its methods run on the worker's own thread."""

    def __init__(self, weights: WeightState, may_sleep: bool) -> None:
        require_readable_store()
        self.weights, self._may_sleep = weights, may_sleep
        self.plan: WorkerPlan | None = None
        self.reserved: Pages | None = None
        self._ports: Ports | None = None  # on worker 0
        self._receiver: receivers.WorkerReceiver | None = None  # on the other workers

    def listen(
        self,
        request: dict[str, Any],
        base: ServedBase,
        whole: Callable[[], Loader] | None = None,
    ) -> dict[str, Any]:
        """Runs on worker 0. With no plan, worker 0 alone receives, with the loader of `whole`."""

        def sliced() -> Loader:
            assert self.plan is not None
            return FirstSliceLoader(self.plan, self.weights, self._free_reservation(), base)

        if self._ports is None:
            is_sliced = self.plan is not None
            self._ports = Ports(base, sliced if is_sliced or whole is None else whole, is_sliced)
        return self._ports.listen(request)

    def open(self, opening: receivers.Opening, rank: int) -> None:
        """Runs on the other workers. Worker 0's receiver reports a failure of any of theirs."""
        assert self.plan is not None
        own = self._receiver = self._receiver or receivers.WorkerReceiver(rank)
        loader = SliceLoader(self.plan, self.weights, self._free_reservation())
        in_background(lambda: own.open(loader, opening))

    def _free_reservation(self) -> Pages | None:
        """A new receiver must not stage over an older one's version that a sleep may need."""
        return None if self.weights.current is not None and self._may_sleep else self.reserved

    def close(self) -> None:
        if self._ports is not None:
            self._ports.close()
        if self._receiver is not None:
            in_background(self._receiver.close)
