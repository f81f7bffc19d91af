"""Learns which slices an SGLang worker needs, as the worker starts."""

import json
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import torch
from sglang.srt.model_loader.loader import DefaultModelLoader, DummyModelLoader
from sglang.srt.runtime_context import get_context, get_parallel

from weightsync import _native
from weightsync._errors import EngineError, Error
from weightsync._model.configs import native_config
from weightsync._plugin.base_weights import BaseWeights, ModelSettings, folder_of
from weightsync._plugin.placement import Placement
from weightsync._plugin.recording import Target
from weightsync._plugin.slicing import Needs
from weightsync._plugin.staging_memory import LARGEST_SHARE
from weightsync._plugin.traced_placement import TracedPlacement
from weightsync._plugin.tracing import Trace, trace_copies
from weightsync._plugin.worker_plan import SHARED_WITH_TARGET, ModelSlices, WorkerPlan

_POST_PROCESSING = "post_load_weights"
# Settings with which no update would be right, their harmless values, and the reasons.
_UNSUPPORTED: dict[str, tuple[object, str]] = {
    "enable_eplb": (False, "its experts move between workers"),
    "elastic_ep_backend": (None, "its workers can change"),
    "enable_paged_experts": (False, "it keeps experts outside of the model"),
    "offload_group_size": (-1, "it keeps weights outside of the model"),
    "dwdp_size": (1, "it keeps experts outside of the model"),
    "dcp_replicate_q_proj": (None, "it copies some weights only as it starts"),
    "hicache_storage_backend": (None, "that store would keep the old version's KV cache"),
    "enable_lmcache": (False, "LMCache would keep the old version's KV cache"),
    "enable_unified_cache_external_linker": (False, "that would keep the old version's KV cache"),
    "disaggregation_mode": ("null", "a request's two servers could hold different versions"),
    "tokenizer_worker_num": (1, "one server process must see all requests in flight"),
}


class _Traced(NamedTuple):
    stored: BaseWeights
    trace: Trace


_traces = weakref.WeakKeyDictionary[Any, _Traced]()  # by model, until the plan is made


def setting(name: str) -> Any:
    return get_context().config_leaf(name)


def _settings_of(config: Any) -> ModelSettings:
    drafts_from = setting("speculative_draft_model_path") or setting("model_path")
    text = config.hf_text_config
    return ModelSettings(
        model=config.model_path,
        revision=config.revision,
        cache=setting("download_dir"),
        dtype=config.dtype,
        layers=getattr(text, "num_hidden_layers", 0),
        ties_head=bool(getattr(text, "tie_word_embeddings", False)),
        architectures=config.hf_config.architectures or [],
        is_dummy=setting("load_format") == "dummy",
        can_update_draft=setting("speculative_algorithm") not in (None, "NGRAM", "STANDALONE")
        and drafts_from == setting("model_path")
        and setting("pp_size") == 1,
    )


def trace(model: Any, config: Any) -> None:
    """Runs before SGLang loads the model, while the parameters are not yet repacked."""
    if config.is_draft_model:
        stored = next(iter(_traces.values())).stored  # the main model is built first
        tensors = stored.draft
    else:
        stored = BaseWeights(_settings_of(config))
        stored.draft = [i for i in stored.draft if not i.name.endswith(SHARED_WITH_TARGET)]
        tensors = stored.manifest
    if tensors:
        with torch.device("cpu"):  # the default device is otherwise the GPU here, but not in a load
            _traces[model] = _Traced(stored, trace_copies(model, tensors, _POST_PROCESSING))
    elif not config.is_draft_model:
        _traces[model] = _Traced(stored, Trace({}, {}, None, []))


class Planning(NamedTuple):
    stored: BaseWeights
    plan: WorkerPlan


def plan_for(runner: Any, drafts: list[Any]) -> Planning:
    """Collective over the workers of one replica. Raises on all of them, or on none."""
    traced, device = dict(_traces), device_of(runner)
    _traces.clear()
    own: list[Needs] | str
    try:
        stored = _require_supported(runner, traced)
        if len(drafts) != 1:  # there is none to update, or each layer of it is a model of its own
            stored.draft = []
        placements: list[Placement] = [_placement_of(runner, traced, stored.manifest), Placement()]
        own = [traced[runner.model].trace.boxes, {}]
        if stored.draft:
            placements[1] = _placement_of(drafts[0], traced, stored.draft)
            own[1] = traced[drafts[0].model].trace.boxes
    except Error as refusal:
        own = str(refusal)
    world = get_parallel().world_group
    everyone: list[Any] = [None] * world.world_size
    torch.distributed.all_gather_object(everyone, own, group=world.cpu_group)
    for each in everyone:
        if isinstance(each, str):
            raise EngineError(f"SGLang's plugin can update no weights: {each}")
    main, draft = (
        ModelSlices.of_worker(placements[i], tensors, world.rank_in_group, [n[i] for n in everyone])
        for i, tensors in enumerate((stored.manifest, stored.draft))
    )
    return Planning(stored, WorkerPlan(main, draft, device))


def device_of(runner: Any) -> torch.device:
    return torch.device("cpu" if runner.device == "cpu" else f"{runner.device}:{runner.gpu_id}")


def _require_supported(runner: Any, traced: dict[Any, _Traced]) -> BaseWeights:
    for name, (harmless, why) in _UNSUPPORTED.items():
        if setting(name) not in (harmless, False):
            raise EngineError(f"with --{name.replace('_', '-')}, {why}. Start it without that flag")
    if type(runner.loader) not in (DefaultModelLoader, DummyModelLoader):
        raise EngineError("its --load-format has a loader of its own. Start it without that flag")
    if runner.model not in traced or not traced[runner.model].stored.manifest:
        raise EngineError(
            "its checkpoint is not safetensors in a folder or in the Hugging Face cache"
        )
    if runner.model_config.quantization == "mxfp8":
        raise EngineError("it renames the tensors of an MXFP8 checkpoint before it loads them")
    if runner.device not in ("cpu", "cuda"):
        raise EngineError(f"it runs on {runner.device}")
    if runner.device == "cuda":
        _native.require_gpu(runner.gpu_id)
    return traced[runner.model].stored


def _placement_of(runner: Any, traced: dict[Any, _Traced], tensors: list[Any]) -> TracedPlacement:
    if rejection := runner.weight_updater.load_rejection("weightsync"):
        raise EngineError(rejection)
    placement = TracedPlacement(
        traced[runner.model].trace, tensors, device_of(runner), _POST_PROCESSING
    )
    if deleted := placement.deleted_targets(runner.model):
        raise EngineError(f"it has deleted {deleted[0].name} after loading it")
    for target in placement.changed_targets():
        if not _is_restored(target):
            raise EngineError(
                f"it has converted {target.name}, and does not convert it back for a new version. "
                "Start it with no --quantization, from a checkpoint that is not quantised, or that "
                "has FP8 block scales which its kernels read as they are"
            )
    return placement


def _is_restored(target: Target) -> bool:
    """Whether SGLang undoes its conversion. It does so only for tiled experts."""
    if (tensor := target.tensor()) is None:
        return False
    method = getattr(target.module, "quant_method", None)
    owners = [
        each for each in type(method).__mro__ if "restore_weights_before_loading" in vars(each)
    ]
    is_tiled = tensor.dtype == target.layout.dtype == torch.bfloat16 and tensor.dim() > 2
    return len(owners) > 1 and is_tiled


def config_of(config: Any) -> _native.Config:
    """Prefers config.json with SGLang's overrides, as SGLang's models write to their configs."""
    try:
        stored = Path(folder_of(_settings_of(config)), "config.json").read_text(encoding="utf-8")
    except OSError:
        return native_config(config.hf_config)
    names = "json_model_override_args", "decrypted_config_file"
    return _native.config_in_sglang(stored, json.dumps({name: setting(name) for name in names}))


def spare_bytes(runner: Any) -> float:
    """Returns how much GPU memory staging may take from the KV cache.

    An SGLang that releases its memory leaves the GPU to a trainer, and one that serves adapters may
    never get a whole version.
    """
    if any(map(setting, ("enable_memory_saver", "max_total_tokens", "enable_lora"))):
        return 0
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(runner.gpu_id)
    return float((free - total * (1 - setting("mem_fraction_static"))) * LARGEST_SHARE)
