"""The part of the plugin that runs in every vLLM worker, on the worker's own thread."""

import dataclasses
import inspect
import json
import logging
import secrets
from typing import Any

import torch
import vllm
from vllm.distributed.weight_transfer import base
from vllm.engine.protocol import EngineClient
from vllm.model_executor.model_loader import reload
from vllm.v1.worker.worker_base import WorkerWrapperBase

from weightsync._errors import EngineError
from weightsync._plugin import receivers, staging_memory
from weightsync._plugin.base_weights import BaseWeights
from weightsync._plugin.following import store_to_follow
from weightsync._plugin.served_base import ServedBase
from weightsync._plugin.weight_state import WeightState
from weightsync._plugin.worker import PluginWorker
from weightsync._plugin.worker_plan import StagedSlices
from weightsync._vllm import planning, settings
from weightsync._vllm.adapter import NEEDS_LORA_FLAGS
from weightsync._vllm.config import config_in_vllm
from weightsync._vllm.settings import has_draft_in_checkpoint
from weightsync._vllm.shared import SharedVersion
from weightsync._vllm.shared_loader import SharedLoader
from weightsync._vllm.update_driver import UpdateDriver

_log = logging.getLogger("vllm.weightsync")  # vLLM prints the messages of the loggers under its own


@dataclasses.dataclass
class _UpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    """An update always loads the current version."""


class Backend(base.WeightTransferEngine):  # type: ignore[misc]
    """vLLM's weight transfer engine. It loads each staged version when worker 0 tells it to.

    Where each worker stages its own slices, a version needs one call to `answer`: "load". If the
    weights are asleep, that only marks them stale, and they are loaded once vLLM is fully awake.
    Where worker 0 stages for all (shared_loader.py), there are three more calls:
    - "map" maps the version from worker 0's memory.
    - "warm" is polled until the mapping's page tables are built.
    - "tidy" unmaps the current version, but keeps it for reloads.
    """

    init_info_cls = base.WeightTransferInitInfo
    update_info_cls = _UpdateInfo

    def __init__(self, *arguments: Any, **options: Any) -> None:
        _require_features()
        super().__init__(*arguments, **options)
        self._target = self.model  # vLLM points `model` at the draft while that is updated
        self.weights, config = WeightState("vLLM", NEEDS_LORA_FLAGS), self.vllm_config
        self._driver, stored = UpdateDriver(), BaseWeights(settings.model_settings(config))
        model_config = config_in_vllm(self.model_config)  # before config.json can change
        self._base = ServedBase(stored, model_config, self.weights, self._driver)
        self._whole = SharedLoader(config, self._base, self.weights, self._driver)
        self._worker = PluginWorker(self.weights, self.model_config.enable_sleep_mode)
        self._take(planning.plan_for(config, self.model, self.device, stored))
        self._draft_is_stale = False
        # vLLM looks up an RPC's method on this wrapper class before it tries the worker.
        WorkerWrapperBase.weightsync = _answer
        WorkerWrapperBase.sleep = _sleep
        WorkerWrapperBase.wake_up = _wake_up
        WorkerWrapperBase.reload_weights = _reload_weights

    def _take(self, found: planning.Planning) -> None:
        plan, self._why_no_load_plan, self._is_layerwise = found
        if plan is None:
            _log.warning("weightsync stages whole versions in host memory: %s", found[1])
            return
        if self._why_no_load_plan:
            _log.info("weightsync gives each slice to vLLM's loader: %s", self._why_no_load_plan)
        self._worker.plan = plan
        self._worker.reserved = staging_memory.reserve(
            plan, lambda: settings.spare_bytes(self.vllm_config, plan.gpu), _log.info
        )

    def parse_init_info(self, init_dict: dict[str, Any]) -> Any:
        raise EngineError("the backend is weightsync, so only a weightsync.Publisher can connect")

    def init_transfer_engine(self, init_info: Any) -> None:
        self.parse_init_info(init_info)

    def start_weight_update(self) -> None:
        if self._is_layerwise:
            reload.initialize_layerwise_reload(self.model)
        else:
            reload.start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        if self.weights.current is None:
            raise EngineError("the backend is weightsync, and it has no version to load")
        if self.model is self._target:
            self.weights.current.load_into(self.model)
        elif isinstance(self.weights.current, StagedSlices):
            self.weights.current.load_draft_into(self.model)

    def finish_weight_update(self) -> None:
        if self._is_layerwise:
            reload.finalize_layerwise_reload(self.model, self.model_config)
        else:
            reload.finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        self._worker.close()

    def answer(self, worker: Any, request: dict[str, Any], rank: int) -> dict[str, Any]:
        """Handles an RPC: a trainer's "listen", or one of worker 0's calls."""
        weights, routes = self.weights, self._driver.routes
        match request["call"]:
            case "listen" if rank == 0:
                if self._worker.plan is not None:
                    self._require_reloadable()
                return self._worker.listen(request, self._base, lambda: self._whole)
            case "name" if rank == 0:
                return {"name": routes.name}
            case "is_secret" if rank == 0:
                given = request["secret"].encode()
                return {"is_secret": secrets.compare_digest(given, routes.secret.encode())}
            case "require_host" if request["host"] != receivers.host_identity():
                raise self._on_another_host("for_adapter" in request)
            case "open" if rank > 0:
                self._worker.open(receivers.Opening(**request["opening"]), rank)
            case "map":
                self._require_reloadable()
                weights.staged = SharedVersion(request["version"])
            case "warm" if isinstance(weights.staged, SharedVersion):
                return {"is_warm": weights.staged.is_warm()}
            case "load":
                self._load_staged(worker)
            case "tidy":
                weights.staged = None
                if weights.current is not None:
                    weights.current.unmap()
        return {}

    def _require_reloadable(self) -> None:
        for module in self.model.modules():
            getattr(module, "validate_weight_reload", lambda: None)()

    def _on_another_host(self, for_adapter: bool) -> EngineError:
        if for_adapter:
            return EngineError("it is on another host than worker 0, so it cannot read an adapter")
        if self._worker.plan is None:
            return EngineError(
                "it is on another host than worker 0. Each worker must then take its own slices, "
                f"and in this vLLM they cannot: {self._why_no_load_plan}"
            )
        return EngineError(
            "it is on another host than worker 0, which listens on loopback. Start vLLM on every "
            "host with WEIGHTSYNC_LISTEN=0.0.0.0:0, WEIGHTSYNC_TOKEN and VLLM_HOST_IP"
        )

    def _load_staged(self, worker: Any) -> None:
        weights = self.weights
        with weights.lock:
            weights.take_staged()
            if not weights.are_asleep:
                self._load(worker)

    def level_of_sleep(self, level: int) -> int:
        """Level 2 discards the weights, so it needs a copy of the version to restore them from."""
        if level < 2 or not self.weights.have_a_version or self.weights.current is not None:
            return level
        _log.warning("weightsync sleeps at level 1, as it has no other copy of the current version")
        return 1

    def note_sleep(self, level: int) -> None:
        self.weights.asleep = {"weights", "kv_cache"}
        self.weights.are_stale |= level == 2
        self._draft_is_stale |= level == 2

    def note_waking(self, tags: list[str] | None) -> bool:
        """Returns whether to restore the weights now.

        That waits until vLLM is fully awake, as a newer version may arrive until then.
        """
        self.weights.asleep -= set(self.weights.asleep if tags is None else tags)
        return self.weights.are_stale and not self.weights.asleep

    def _load(self, worker: Any) -> None:
        current, config = self.weights.current, self.vllm_config
        has_draft = isinstance(current, StagedSlices) and current.has_draft
        is_stored = has_draft_in_checkpoint(config) and config.load_config.load_format != "dummy"
        # Only vLLM's own reload restores a draft that the version lacks.
        if self._draft_is_stale and is_stored and not has_draft:
            worker.reload_weights()
        for start in ("start_weight_update", "start_draft_weight_update")[: 1 + has_draft]:
            getattr(worker, start)()
            worker.update_weights({})
            worker.finish_weight_update()
        self._draft_is_stale = self.weights.are_stale = self.weights.are_external = False

    def restore(self, worker: Any) -> bool:
        """Reloads the weights that vLLM should hold. Returns False if those are unknown."""
        weights = self.weights
        if weights.current is not None:
            self._load(worker)
            weights.current.unmap()
        elif weights.have_a_version:
            if weights.are_stale:
                raise EngineError("the last version has failed to load. Publish another")
        elif weights.have_an_adapter and not weights.are_external:
            worker.reload_weights()
            self.note_reload()
        else:
            return False
        return True

    def note_reload(self) -> None:
        self.weights.are_stale = self._draft_is_stale = False


def _require_features() -> None:
    """Checks for what the plugin uses, whatever the release's number."""
    if not hasattr(reload, "start_reload"):
        raise EngineError(f"the plugin needs vLLM 0.34 or later, not {vllm.__version__}")
    if store_to_follow() and "weightsync" not in (vllm.envs.VLLM_PLUGINS or ()):
        raise EngineError("WEIGHTSYNC_FOLLOW needs VLLM_PLUGINS=weightsync")
    # vLLM's routes ignore a parameter that they do not know.
    if "clear_cache" not in inspect.signature(EngineClient.pause_generation).parameters:
        raise EngineError(
            f"vLLM {vllm.__version__} no longer clears its prefix cache in a pause, which the "
            "plugin relies on. Upgrade weightsync"
        )


def _answer(wrapper: Any, text: str) -> dict[str, Any]:
    """Returns errors as values, as vLLM stops reading workers' answers at the first exception."""
    worker = wrapper.worker
    rank = planning.rank_in_server(worker.vllm_config.parallel_config, worker.rank)
    backend: Backend = worker.weight_transfer_engine
    try:
        return backend.answer(worker, json.loads(text), rank)
    except Exception as error:
        message = f"vLLM's worker {rank}: {error}"
        if rank != worker.rank:  # vLLM drops the answers of all replicas but the first
            raise EngineError(message) from error
        return {"error": {"type": "EngineError", "message": message}}


def _sleep(wrapper: Any, level: int = 1, **options: Any) -> Any:
    backend = wrapper.worker.weight_transfer_engine
    with backend.weights.lock:
        level = backend.level_of_sleep(level)
        result = wrapper.worker.sleep(level, **options)
        backend.note_sleep(level)
    return result


def _wake_up(wrapper: Any, tags: list[str] | None = None, **options: Any) -> Any:
    backend = wrapper.worker.weight_transfer_engine
    with backend.weights.lock:
        result = wrapper.worker.wake_up(tags, **options)
        if backend.note_waking(tags):
            backend.restore(wrapper.worker)
    return result


def _reload_weights(wrapper: Any, *arguments: Any, **options: Any) -> None:
    """Reloads the current version if no source is given. vLLM would load its initial weights."""
    backend = wrapper.worker.weight_transfer_engine
    with backend.weights.lock:
        if any(arguments[:2]) or options.get("weights_iterator") or options.get("weights_path"):
            backend.weights.note_other_weights()
        elif backend.restore(wrapper.worker):
            return
        wrapper.worker.reload_weights(*arguments, **options)
        backend.note_reload()
