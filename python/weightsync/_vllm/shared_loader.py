"""The loader of a vLLM that has no load plan: worker 0 stages one copy, which all workers map."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from weightsync._engine.loaders import Loader, StagedVersion
from weightsync._errors import EngineError
from weightsync._native import Config, Deadline, InFlight, Pages
from weightsync._vllm import shared
from weightsync._vllm.adapter import Adapter, LoraServing, require_lora_flags
from weightsync._vllm.base_weights import BaseWeights
from weightsync._vllm.update_driver import LOAD_SECONDS, UpdateDriver
from weightsync._vllm.weight_state import WeightState

_WARMING_SECONDS = 30


class _Version(NamedTuple):
    pages: Pages
    digests: list[str]


class SharedLoader(Loader):
    """Runs only in worker 0, on the receiver's threads. It also serves unmerged adapters.

    `_base_lock` keeps the weights from changing while a named adapter is checked and committed.
    """

    def __init__(
        self,
        vllm_config: Any,
        base: BaseWeights,
        weights: WeightState,
        driver: UpdateDriver,
        config: Config,
    ) -> None:
        super().__init__(base.manifest)
        self.config, self._vllm_config = config, vllm_config
        self._base, self._weights, self._driver = base, weights, driver
        self._staged: _Version | Adapter | None = None
        self._version: _Version | None = None  # kept to reload when vLLM wakes up
        self._lora = LoraServing()
        self._base_lock = threading.Lock()
        self._named: dict[str, list[str]] = {}  # each named adapter's base, as digests

    def stage(self, version: StagedVersion) -> None:
        routes = self._driver.routes
        if version.adapter is not None:
            require_lora_flags(self._vllm_config)
            self.require_base_of_adapter(version.digests)
            self._staged = Adapter(version, *version.adapter)
            self._staged.test_load(routes)
            return
        self._base.require_plausible(version.manifest)
        self._staged = _Version(version.pages, version.digests)
        routes.ask_workers("map", version=shared.describe(version))
        until = time.monotonic() + _WARMING_SECONDS
        while time.monotonic() < until:
            if all(each["is_warm"] for each in routes.ask_workers("warm")):
                break
            time.sleep(0.005)

    def require_base_of_adapter(self, digests: list[str]) -> None:
        if self._weights.are_asleep:
            raise EngineError("vLLM's weights are asleep. Wake them before an adapter comes")
        is_known = not (self._weights.are_external or self._driver.weights_invalid)
        if self._weights.are_stale and self._version is None:  # nothing would restore them
            is_known &= self._weights.have_an_adapter
        self._base.require(digests, self._version.digests if self._version else None, is_known)

    @contextlib.contextmanager
    def serving_adapter(self, name: str, base: list[str]) -> Iterator[None]:
        """Checks a named adapter's base once more, and keeps that base while it is committed."""
        with self._base_lock:
            self.require_base_of_adapter(base)
            self._named[name] = base
            self._weights.have_an_adapter = True
            yield

    def pause(self, in_flight: InFlight, deadline: Deadline) -> None:
        self._driver.pause(in_flight, deadline)

    def load(self, step: int, seconds: float) -> None:
        staged, self._staged = self._staged, None
        assert staged is not None
        if isinstance(staged, Adapter):
            self._lora.serve(staged, self._driver.routes, max(seconds, LOAD_SECONDS))
            self._weights.have_an_adapter = True
        else:
            with self._base_lock:
                self._version = staged
                self._driver.load(seconds, lambda: self._withdraw_adapters(staged.digests))
        self._driver.label(step)

    def _withdraw_adapters(self, digests: list[str]) -> None:
        """An adapter must not be applied to other weights than its own base."""
        self._lora.withdraw(self._driver.routes)
        for name in [name for name, base in self._named.items() if base != digests]:
            self._driver.routes.ask_adapters("withdraw", name)
            del self._named[name]
        self._weights.have_an_adapter = bool(self._named)

    def end(self) -> None:
        self._staged = None
        self._driver.resume()
        self._driver.routes.tidy()
