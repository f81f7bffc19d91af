"""The part of the plugin that runs in every vLLM worker, on the worker's own thread."""

import dataclasses
import json
from typing import Any

import torch
import vllm
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload
from vllm.v1.worker.worker_base import WorkerWrapperBase

from weightsync._errors import EngineError
from weightsync._vllm.config import config_in_vllm
from weightsync._vllm.shared import SharedVersion
from weightsync._vllm.update_driver import UpdateDriver, WeightState


@dataclasses.dataclass
class _UpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    key: str


class Backend(base.WeightTransferEngine):  # type: ignore[misc]
    """vLLM's weight transfer engine. It loads the versions that the UpdateDriver has staged.

    Each version goes through four calls to `answer`:
    1. "map" maps the version from worker 0's memory.
    2. "warm" is polled until the mapping's page tables are built.
    3. "load" makes it the current version and loads it. If the weights are asleep, they are only
       marked stale, and are loaded once vLLM is fully awake.
    4. "tidy" forgets older versions, and unmaps the current version but keeps it for reloads.
    """

    init_info_cls = base.WeightTransferInitInfo
    update_info_cls = _UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        if not hasattr(reload, "start_reload"):
            raise EngineError(f"the plugin needs vLLM 0.34 or later, not {vllm.__version__}")
        super().__init__(*arguments, **options)
        # On a CPU, vLLM would pick its direct reload, which cannot undo the CPU backend's
        # repacking.
        self._is_layerwise = self.device.type == "cpu"
        self._weights = WeightState()
        self._model_settings = config_in_vllm(self.model_config)  # before config.json can change
        self._driver: UpdateDriver | None = None
        self._versions: dict[str, SharedVersion] = {}
        self._current: str | None = None
        self._asleep: set[str] = set()
        self._draft_is_stale = False
        # vLLM looks up an RPC's method on this wrapper class before it tries the worker.
        WorkerWrapperBase.weightsync = _answer
        WorkerWrapperBase.sleep = _sleep
        WorkerWrapperBase.wake_up = _wake_up
        WorkerWrapperBase.reload_weights = _reload_weights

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
        self._current = update_info.key
        loaded = self.model.load_weights(self._versions[update_info.key].tensors())
        if loaded is not None and not loaded:
            raise EngineError("vLLM's loader has found no use for any tensor")

    def finish_weight_update(self) -> None:
        if self._is_layerwise:
            reload.finalize_layerwise_reload(self.model, self.model_config)
        else:
            reload.finish_reload(self.model, self.model_config, self.device)
        self._weights.are_stale = self._weights.are_external = False

    def shutdown(self) -> None:
        if self._driver is not None:
            self._driver.stop_listening()

    def answer(self, worker: Any, request: dict[str, Any], rank: int) -> dict[str, Any]:
        """Handles an RPC: a trainer's "listen", or one of the UpdateDriver's calls."""
        call = request["call"]
        if call == "listen" and rank == 0:
            self._driver = self._driver or UpdateDriver(
                self.vllm_config, self._model_settings, self._weights
            )
            return self._driver.listen(request)
        if call == "name" and self._driver is not None:
            return {"name": self._driver.name}
        if call == "map":
            for module in self.model.modules():
                getattr(module, "validate_weight_reload", lambda: None)()
            self._versions[request["key"]] = SharedVersion(request["version"])
        if call == "warm":
            return {"is_warm": self._versions[request["key"]].is_warm()}
        if call == "load":
            self._current, self._weights.are_stale = request["key"], True
            if not self._weights.are_asleep:
                self._load(worker)
        if call == "tidy":
            self._versions = {k: each for k, each in self._versions.items() if k == self._current}
            for each in self._versions.values():
                each.unmap()
        return {}

    def note_sleep(self, level: int) -> None:
        self._asleep = {"weights", "kv_cache"}
        self._weights.are_asleep = True
        self._weights.are_stale |= level == 2
        self._draft_is_stale |= level == 2

    def note_waking(self, tags: list[str] | None) -> bool:
        """Returns whether to restore the weights now.

        That waits until vLLM is fully awake, as a newer version may arrive until then.
        """
        self._asleep -= set(self._asleep if tags is None else tags)
        self._weights.are_asleep = "weights" in self._asleep
        return self._weights.are_stale and not self._asleep

    def _load(self, worker: Any) -> None:
        # Only vLLM's own reload restores a draft model. The version then replaces the other
        # weights.
        if self._draft_is_stale and _has_draft_in_checkpoint(worker):
            worker.reload_weights()
        self._draft_is_stale = False
        worker.start_weight_update()
        worker.update_weights({"key": self._current})
        worker.finish_weight_update()

    def restore(self, worker: Any) -> bool:
        """Reloads the weights that vLLM should hold. Returns False if those are unknown."""
        if self._current is not None:
            self._load(worker)
            self._versions[self._current].unmap()
        elif self._weights.have_an_adapter and not self._weights.are_external:
            worker.reload_weights()
            self.note_reload()
        else:
            return False
        return True

    def note_reload(self) -> None:
        self._weights.are_stale = self._draft_is_stale = False

    def note_other_weights(self) -> None:
        self._current, self._weights.are_external = None, True


def _has_draft_in_checkpoint(worker: Any) -> bool:
    """Whether the draft model is in the main checkpoint, as MTP layers are. Versions omit it."""
    config = worker.vllm_config
    draft = getattr(config.speculative_config, "draft_model_config", None)
    if draft is None or draft is config.model_config or config.load_config.load_format == "dummy":
        return False
    return bool(draft.model == config.model_config.model)


def _answer(wrapper: Any, text: str) -> dict[str, Any]:
    """Returns errors as values, as vLLM stops reading workers' answers at the first exception."""
    worker = wrapper.worker
    parallel = worker.vllm_config.parallel_config
    replica = parallel.data_parallel_index
    if parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb:
        replica = 0 if parallel.data_parallel_external_lb else parallel.data_parallel_rank_local
    rank = replica * parallel.world_size + worker.rank
    backend: Backend = worker.weight_transfer_engine
    try:
        return backend.answer(worker, json.loads(text), rank)
    except Exception as error:
        if replica > 0:  # vLLM drops these replicas' answers
            raise
        return {"error": {"type": "EngineError", "message": f"vLLM's worker {rank}: {error}"}}


def _sleep(wrapper: Any, level: int = 1, **options: Any) -> Any:
    result = wrapper.worker.sleep(level, **options)
    wrapper.worker.weight_transfer_engine.note_sleep(level)
    return result


def _wake_up(wrapper: Any, tags: list[str] | None = None, **options: Any) -> Any:
    result = wrapper.worker.wake_up(tags, **options)
    backend = wrapper.worker.weight_transfer_engine
    if backend.note_waking(tags):
        backend.restore(wrapper.worker)
    return result


def _reload_weights(wrapper: Any, *arguments: Any, **options: Any) -> None:
    """Reloads the current version if no source is given. vLLM would load its initial weights."""
    backend = wrapper.worker.weight_transfer_engine
    if any(arguments[:2]) or options.get("weights_iterator") or options.get("weights_path"):
        backend.note_other_weights()
    elif backend.restore(wrapper.worker):
        return
    wrapper.worker.reload_weights(*arguments, **options)
    backend.note_reload()
