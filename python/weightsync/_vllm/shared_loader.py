"""The loader of a vLLM whose workers cannot take slices: worker 0 stages one copy for all."""

import time
from typing import Any

from weightsync._engine.loaders import Loader, StagedVersion
from weightsync._errors import Mismatch
from weightsync._native import Deadline, InFlight, Pages, TensorInfo
from weightsync._plugin.driver import LOAD_SECONDS
from weightsync._plugin.served_base import ServedBase
from weightsync._plugin.weight_state import WeightState
from weightsync._vllm import shared
from weightsync._vllm.adapter import Adapter, LoraServing, require_lora_flags
from weightsync._vllm.update_driver import UpdateDriver

_WARMING_SECONDS = 30


class SharedLoader(Loader):
    """Runs only in worker 0, on the receiver's threads. It also takes adapters with no name."""

    def __init__(
        self, vllm_config: Any, base: ServedBase, weights: WeightState, driver: UpdateDriver
    ) -> None:
        super().__init__(base.manifest)
        self.config, self._vllm_config = base.config, vllm_config
        self._base, self._weights, self._driver = base, weights, driver
        self._staged: Pages | Adapter | None = None
        self._version: Pages | None = None  # kept to reload when vLLM wakes up
        self._lora = LoraServing()

    def stage(self, version: StagedVersion) -> None:
        routes = self._driver.routes
        if version.adapter is not None:
            require_lora_flags(self._vllm_config)
            self._base.require_base_of_adapter(self.digests)
            self._staged = Adapter(version)
            self._staged.test_load(routes)
            return
        self._require_plausible(version.manifest)
        self._staged = version.pages
        routes.ask_workers("map", version=shared.describe(version))
        until = time.monotonic() + _WARMING_SECONDS
        while time.monotonic() < until:
            if all(each["is_warm"] for each in routes.ask_workers("warm")):
                break
            time.sleep(0.005)

    def _require_plausible(self, version: list[TensorInfo]) -> None:
        """Refuses a quantisation mismatch, as vLLM would silently read plain values as FP8."""
        has_codes = any(info.dtype == "F8_E4M3" for info in version)
        is_quantised = self._vllm_config.model_config.quantization is not None
        if not self.manifest and has_codes != is_quantised:
            raise Mismatch(
                "only one of vLLM and the version is quantised, and vLLM's checkpoint cannot be "
                "read to see whether they fit. Start it from a folder of safetensors"
            )

    def pause(self, in_flight: InFlight, deadline: Deadline) -> None:
        self._driver.pause(in_flight, deadline)

    def load(self, step: int, seconds: float) -> None:
        staged, self._staged, routes = self._staged, None, self._driver.routes
        assert staged is not None
        if isinstance(staged, Adapter):
            self._lora.serve(staged, routes, max(seconds, LOAD_SECONDS))
            self._weights.have_an_adapter = True
            self._driver.label(step)
        else:
            self._version = staged
            self._base.load(self.digests, step, seconds, lambda: self._lora.withdraw(routes))

    def end(self) -> None:
        self._staged = None
        self._driver.resume()
        self._driver.routes.tidy()
