"""The part of the plugin that runs in every SGLang worker, on the scheduler's thread."""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from safetensors.torch import load
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_parallel

from weightsync._errors import EngineError, Error
from weightsync._plugin import receivers, staging_memory
from weightsync._plugin.placement import Placement
from weightsync._plugin.served_base import ServedBase
from weightsync._plugin.traced_placement import TracedPlacement
from weightsync._plugin.weight_state import WeightState
from weightsync._plugin.worker import PluginWorker
from weightsync._plugin.worker_plan import StagedSlices
from weightsync._sglang import planning
from weightsync._sglang.planning import setting
from weightsync._sglang.server_driver import ServerDriver

_log = logging.getLogger("sglang.weightsync")  # a logger that SGLang prints

_NEEDS_NAME = "SGLang serves an adapter only under a name. Give the publisher serve_as=NAME"
_ONLY_COPY = (
    "The weights were not released, because they are the only copy of the version. A transfer has "
    "overwritten weightsync's own copy. Wait for that version, or publish another"
)


class Backend:
    """Answers the server's calls. SGLang passes each call to all workers between two batches.

    A version that is loaded while the weights are released only marks them stale. Stale weights are
    loaded once SGLang has resumed all of its memory.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._runner = scheduler, scheduler.tp_worker.model_runner
        drafting = scheduler.draft_worker
        self._drafts = [each for _, each in drafting.weight_update_runners()] if drafting else []
        world, parallel = get_parallel().world_group, get_parallel()
        replica = parallel.dp_rank if setting("dp_size") > 1 else 0
        self._rank = replica * world.world_size + world.rank_in_group
        self.weights = WeightState("SGLang", _NEEDS_NAME)
        self._worker = PluginWorker(self.weights, setting("enable_memory_saver"))
        self._refusal, self._draft_is_stale = "", False
        try:
            stored, plan = planning.plan_for(self._runner, self._drafts)
        except EngineError as refusal:
            self._refusal = str(refusal)
            _log.warning("%s", refusal)
            return
        self._worker.plan = plan
        self._worker.reserved = staging_memory.reserve(
            plan, lambda: planning.spare_bytes(self._runner), _log.info
        )
        driver = ServerDriver(setting("dp_size") * world.world_size, setting("nnodes"))
        config = planning.config_of(self._runner.model_config)
        self._base = ServedBase(stored, config, self.weights, driver)

    def answer(self, call: dict[str, Any]) -> tuple[bool, str]:
        """Returns whether the call has succeeded, and the answer as JSON or else the error.

        Only the first worker of a group is heard, so it answers for the others' failures too.
        """
        answer, failure = None, ""
        try:
            if self._refusal:
                return False, self._refusal
            answer = self._answer(call)
        except Exception as error:
            if not isinstance(error, Error):
                _log.exception("weightsync's call %s has failed", call.get("call"))
            failure = f"SGLang's worker {self._rank}: {error}"
        failure = next(filter(None, control_request_all_gather_object(failure)), "")
        return not failure, failure or json.dumps(answer)

    def _answer(self, call: dict[str, Any]) -> Any:
        match call["call"]:
            case "listen" if self._rank == 0:
                return self._worker.listen(call, self._base)
            case "open" if self._rank > 0:
                self._worker.open(receivers.Opening(**call["opening"]), self._rank)
            case "state":
                lists = self._scheduler.request_lists().values()
                return {
                    "lacks_kv_cache": "kv_cache" in self.weights.asleep,
                    "has_begun": any(each.output_ids for held in lists for each in held),
                }
            case "flush":
                if not self._scheduler.flush_cache(empty_cache=False):
                    raise EngineError("it cannot flush its radix cache now. Continue it first")
            case "load":
                self._load_staged(call["label"])
            case "load_adapter":
                config, tensors = json.loads(call["config"]), load(call["tensors"])
                loaded = self._runner.load_lora_adapter_from_tensors(
                    _reference_to(call), tensors, config
                )
                if not loaded.success:
                    raise EngineError(loaded.error_message)
            case "unload_adapter":
                self._scheduler.wait_for_launched_forward()
                if call["id"] in self._runner.lora_manager.lora_refs:
                    self._runner.unload_lora_adapter(_reference_to(call))
        return None

    def _load_staged(self, label: str) -> None:
        scheduler, weights = self._scheduler, self.weights
        with weights.lock:
            weights.take_staged()
            if not weights.are_asleep:
                self._load()
        scheduler.record_weight_version_change(label)

    def _load(self) -> None:
        current = self.weights.current
        assert isinstance(current, StagedSlices)
        self._scheduler.wait_for_launched_forward()
        self._scheduler.weight_updater._session = (
            None  # this version replaces a sender's open update
        )
        update(self._runner, current.plan.main.placement, current.load_into)
        if current.has_draft:
            update(self._drafts[0], current.plan.draft.placement, current.load_draft_into)
        elif self._draft_is_stale:
            for draft in self._drafts:
                _reload_from_checkpoint(draft, self._runner)
        if self._runner.device != "cpu":  # the next version may then take the staging memory
            torch.cuda.current_stream().synchronize()
        self._draft_is_stale = self.weights.are_stale = self.weights.are_external = False

    @contextlib.contextmanager
    def changing_memory(self) -> Iterator[None]:
        """Surrounds a release or a resume, and restores the version once all memory is back."""
        weights = self.weights
        with weights.lock:
            yield
            weights.asleep = set(self._scheduler.weight_updater.offload_tags)
            if weights.are_asleep and not setting("enable_weights_cpu_backup"):
                weights.are_stale |= setting("enable_memory_saver")
                self._draft_is_stale |= weights.are_stale and self._can_reload_drafts()
            if (
                weights.are_stale
                and weights.current
                and not weights.asleep & {"weights", "kv_cache"}
            ):
                self._load()

    def why_not_to_release(self, tags: list[str] | None) -> str:
        """Collective. Call it within `changing_memory`."""
        loses_values = setting("enable_memory_saver") and not setting("enable_weights_cpu_backup")
        lacks_copy = self.weights.have_a_version and self.weights.current is None
        is_needed = loses_values and (not tags or "weights" in tags) and lacks_copy
        return _ONLY_COPY if any(control_request_all_gather_object(is_needed)) else ""

    def _can_reload_drafts(self) -> bool:
        return not setting("enable_draft_weights_cpu_backup") and all(
            hasattr(each.loader, "_get_all_weights") for each in self._drafts
        )


def _reload_from_checkpoint(draft: Any, main: Any) -> None:
    """Keeps the values of the embeddings and the head, which a draft shares with the main model."""
    of_main = {each.data_ptr() for each in main.model.parameters()}
    shared = [each.data for each in draft.model.parameters() if each.data_ptr() in of_main]
    values = [each.to("cpu", copy=True) for each in shared]
    config, loader, device = draft.model_config, draft.loader, planning.device_of(draft)
    with draft.weight_updater.weight_scope(), set_default_torch_dtype(config.dtype):
        loader.restore_weights_before_loading(draft.model, device)
        stored = loader._get_all_weights(config, draft.model)
        loader.load_weights_and_postprocess(draft.model, stored, device)
    for tensor, kept in zip(shared, values, strict=True):
        tensor.copy_(kept)


def update(runner: Any, placement: Placement, write: Callable[[Any], None]) -> None:
    """Runs SGLang's own steps around the copies. Its post-processing runs exactly once."""
    assert isinstance(placement, TracedPlacement)
    updater = runner.weight_updater
    dtype = set_default_torch_dtype(runner.model_config.dtype)
    with torch.no_grad(), dtype, placement.keeping_addresses():
        updater.begin_weight_update()
        with updater.weight_scope():
            write(runner.model)
        if incomplete := updater.end_weight_update(run_post_load=False):
            raise EngineError(incomplete)


def _reference_to(call: dict[str, Any]) -> Any:
    """A worker refuses two adapters of one name, so there each version's name is its ID."""
    return LoRARef(call["id"], call["id"], call["id"], call["is_pinned"])
