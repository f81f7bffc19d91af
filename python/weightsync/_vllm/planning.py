"""Learns which slices a worker needs, as the worker starts.

vLLM records its own loader as a load plan where it can. Otherwise weightsync traces the loader.
"""

import logging
from typing import Any, NamedTuple

import torch
import vllm
from vllm import envs
from vllm.config import set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer import base
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader import reload

from weightsync import _native
from weightsync._errors import EngineError, Error
from weightsync._model.tensors import DTYPES
from weightsync._native import TensorInfo
from weightsync._plugin.base_weights import BaseWeights
from weightsync._plugin.placement import Placement, may_be_rescaled, sample_of
from weightsync._plugin.slicing import Needs, whole_box
from weightsync._plugin.traced_placement import TracedPlacement
from weightsync._plugin.tracing import trace_reads
from weightsync._plugin.worker_plan import ModelSlices, WorkerPlan
from weightsync._vllm.load_plan import (
    LoaderPlacement,
    PlannedPlacement,
    keeping_parameters,
    parameters_written_by,
    tensors_of,
)


class NoPlan(Exception):
    """Says why vLLM has no load plan."""


class NoDirectReload(NoPlan):
    """vLLM has chosen its direct reload, which would fail for this model."""


class Planning(NamedTuple):
    plan: WorkerPlan | None  # None if the workers cannot each take their own slices
    why_no_load_plan: str
    is_layerwise: bool  # whether to use vLLM's layerwise reload, whichever it would choose


def plan_for(config: Any, model: Any, device: torch.device, stored: BaseWeights) -> Planning:
    """Collective over vLLM's workers."""
    parallel, tensors = config.parallel_config, stored.manifest
    # On a CPU, vLLM would pick its direct reload, which cannot undo the repacking.
    is_on_cpu = device.type == "cpu"
    if getattr(parallel, "enable_elastic_ep", False):  # a new worker would gather alone
        return Planning(None, "its workers can change", is_on_cpu)
    placement: Placement | None = None
    needs: Needs | None = None
    is_layerwise = is_on_cpu
    if not (why := _why_no_slices(config, model, device, tensors)):
        try:
            placement, needs = _from_load_plan(config, model, device, tensors)
            is_layerwise = False
        except NoPlan as reason:
            why, is_layerwise = str(reason), is_on_cpu or isinstance(reason, NoDirectReload)
            with set_current_vllm_config(config):
                trace = trace_reads(model, tensors)
            placement, needs = TracedPlacement(trace, tensors, device), trace.boxes
    world, server = get_world_group(), _first_replica_of_server(parallel)
    everyone: list[Any] = [None] * world.world_size
    torch.distributed.all_gather_object(everyone, (server, needs, why), group=world.cpu_group)
    ours = {rank: each for rank, each in enumerate(everyone) if each[0] == server}
    for _, theirs, their_reason in ours.values():
        if theirs is None:
            return Planning(None, their_reason, is_layerwise)
    assert placement is not None
    worker = list(ours).index(world.rank_in_group)
    main = ModelSlices.of_worker(placement, tensors, worker, [each[1] for each in ours.values()])
    whole = [(info, whole_box(info.shape)) for info in stored.draft]
    draft = ModelSlices(LoaderPlacement(stored.draft, device), whole)
    return Planning(WorkerPlan(main, draft, device), why, is_layerwise)


def _first_replica_of_server(parallel: Any) -> int:
    """With an external load balancer, one process group spans several servers."""
    if parallel.data_parallel_external_lb:
        return int(parallel.data_parallel_index)
    if parallel.data_parallel_hybrid_lb:
        return int(parallel.data_parallel_index - parallel.data_parallel_rank_local)
    return 0


def rank_in_server(parallel: Any, rank_in_replica: int) -> int:
    replica = parallel.data_parallel_index - _first_replica_of_server(parallel)
    return int(replica * parallel.world_size + rank_in_replica)


def _why_no_slices(config: Any, model: Any, device: torch.device, tensors: list[TensorInfo]) -> str:
    if not tensors:
        return "its checkpoint is not safetensors in a folder or in the Hugging Face cache"
    if config.lora_config is not None and envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
        return "it has VLLM_ALLOW_RUNTIME_LORA_UPDATING, for adapters with no serve_as"
    if config.parallel_config.enable_eplb:
        return "EPLB moves its experts between workers"
    if any(_quantises_online(module) for module in model.modules()):
        return "it quantises the weights as it loads them"
    loader = model_loader.get_model_loader(config.load_config)
    if not isinstance(loader, model_loader.DefaultModelLoader | model_loader.DummyModelLoader):
        return f"it has --load-format {config.load_config.load_format}"
    if device.type not in ("cpu", "cuda"):
        return f"it runs on {device.type}"
    if device.type == "cpu" and hasattr(torch.ops._C, "create_onednn_mm_handler"):
        return "its CPU kernels repack the weights"
    try:
        if device.type == "cuda":
            _native.require_gpu(device.index)
    except Error as refusal:
        return str(refusal)
    return ""


def _quantises_online(module: Any) -> bool:
    return bool(getattr(getattr(module, "quant_method", None), "uses_meta_device", False))


def _from_load_plan(
    config: Any, model: Any, device: torch.device, tensors: list[TensorInfo]
) -> tuple[Placement, Needs]:
    """vLLM plans only within a reload, so this loads the checkpoint a second time."""
    if not hasattr(reload, "plan_loads"):
        raise NoPlan(f"vLLM {vllm.__version__} records no load plan")
    if config.lora_config is not None:
        raise NoPlan("it serves LoRA adapters")
    try:
        reload.check_plannable(model)
    except RuntimeError as refusal:
        raise NoPlan(str(refusal)) from None
    metas = [base.ParamMeta(info.name, DTYPES[info.dtype], tuple(info.shape)) for info in tensors]
    layouts = _layouts_of(model)
    with set_current_vllm_config(config), torch.no_grad():
        try:
            reload.start_reload(model)
        except RuntimeError as refusal:  # which leaves the model untouched
            raise NoDirectReload(str(refusal)) from None
        plan, failure = None, ""
        try:
            with keeping_parameters(model):
                plan = reload.plan_loads(model, metas)
        except (RuntimeError, ValueError) as error:
            logging.getLogger("weightsync").debug("vLLM has made no load plan", exc_info=True)
            failure = str(error)
        loader = model_loader.get_model_loader(config.load_config)
        loader.enable_weights_track = False  # it would miss the parameters that vLLM has derived
        with keeping_parameters(model):
            loader.load_weights(model, config.model_config)
        held, entries = tensors_of(model), plan.entries.values() if plan else ()
        written = {name for entry in entries for name in parameters_written_by(entry)}
        views = {name: sample_of(held[name]) for name in written}
        before = {name: view.clone() for name, view in views.items()}
        reload.finish_reload(model, config.model_config, device)
    if changed := layouts.items() - _layouts_of(model).items():
        raise EngineError(
            f"vLLM's direct reload does not restore the shape of {min(changed)[0]}, so no update "
            "would be right. Start vLLM with VLLM_RELOAD_MODE=layerwise"
        )
    if plan is None:
        raise NoPlan(failure)
    repacked = {
        name
        for name, view in views.items()
        if may_be_rescaled(name, view) or not torch.equal(view, before[name])
    }
    boxes = (plan.get_boxes(info.name) for info in tensors)
    needs = {index: own for index, own in enumerate(boxes) if own}
    return PlannedPlacement(model, plan, repacked, tensors, device), needs


def _layouts_of(model: Any) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (each.shape, each.dtype) for name, each in model.named_parameters()}
