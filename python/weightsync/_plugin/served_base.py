"""Keeps adapters from being applied to other weights than those that they were trained on."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from weightsync._errors import EngineError, Mismatch
from weightsync._native import Config, VersionDigests
from weightsync._plugin.base_weights import BaseWeights
from weightsync._plugin.driver import Driver
from weightsync._plugin.weight_state import WeightState


class ServedBase:
    """Worker 0's record of the weights that the engine holds, and of the adapters on them.

    `_lock` keeps the weights from changing while a named adapter is checked and committed.
    """

    def __init__(
        self, stored: BaseWeights, config: Config, weights: WeightState, driver: Driver
    ) -> None:
        self.manifest, self.config, self.driver = stored.manifest, config, driver
        self._stored, self._weights = stored, weights
        self._version: VersionDigests | None = None  # of the last version that was loaded
        self._named: dict[str, VersionDigests] = {}  # each named adapter's base
        self._lock = threading.Lock()

    def require_base_of_adapter(self, adapter: VersionDigests) -> None:
        weights, engine = self._weights, self.driver.engine
        if weights.are_asleep:
            raise EngineError(
                f"{engine}'s weights are asleep or released. Wake them before an adapter comes"
            )
        is_known = not (weights.are_external or self.driver.weights_invalid)
        if weights.are_stale and self._version is None:  # nothing would restore them
            is_known &= weights.have_an_adapter
        served = None
        if is_known and self.manifest:
            served = self._version.by_name() if self._version else self._stored.digests
        remedy = f"Start {engine} from that base, or publish it with adapter=False"
        if served is None:
            raise Mismatch(
                f"what {engine} holds cannot be compared with the adapter's base. {remedy}"
            )
        if name := self._first_difference(served, adapter):
            raise Mismatch(
                f"{name} differs from the trainer's, so {engine} does not hold the adapter's "
                f"own base: it may have been merged into. {remedy}"
            )

    def _first_difference(self, served: dict[str, str], adapter: VersionDigests) -> str:
        base = adapter.by_name()
        return next((i.name for i in self.manifest if served[i.name] != base[i.name]), "")

    @contextlib.contextmanager
    def serving_adapter(self, name: str, adapter: VersionDigests) -> Iterator[None]:
        """Checks a named adapter's base once more, and keeps that base while it is committed."""
        with self._lock:
            self.require_base_of_adapter(adapter)
            self._named[name] = adapter
            self._weights.have_an_adapter = True
            yield

    def load(
        self,
        version: VersionDigests,
        step: int,
        seconds: float,
        before: Callable[[], None] | None = None,
    ) -> None:
        """Has all workers load a version, once the adapters of other weights are withdrawn."""

        def withdraw_adapters() -> None:
            if before is not None:
                before()
            served = version.by_name() if self._named else {}
            for name, adapter in list(self._named.items()):
                if self._first_difference(served, adapter):
                    self.driver.withdraw_adapter(name)
                    del self._named[name]
            self._weights.have_an_adapter = bool(self._named)

        with self._lock:
            self._version = version
            self.driver.load(step, seconds, withdraw_adapters)
