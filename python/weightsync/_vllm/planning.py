"""Has vLLM record its own loader as the worker starts, to learn which slices the worker needs."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer import base
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader import reload

from weightsync import _native
from weightsync._errors import EngineError, Error
from weightsync._model.tensors import DTYPES
from weightsync._native import TensorInfo
from weightsync._vllm import slicing
from weightsync._vllm.base_weights import BaseWeights
from weightsync._vllm.worker_plan import (
    WorkerPlan,
    keeping_parameters,
    parameters_written_by,
    tensors_of,
)

_SAMPLES = 16  # along each dimension of a parameter


class NoPlan(Exception):
    """Says why vLLM's workers cannot each take their own slices."""


class NoDirectReload(NoPlan):
    """vLLM has chosen its direct reload, which would fail for this model."""


class _Trace(NamedTuple):
    plan: Any  # vLLM's LoadPlan
    repacked: set[str]  # the parameters whose bytes vLLM's post-processing changes


def plan_for(config: Any, model: Any, device: torch.device, stored: BaseWeights) -> WorkerPlan:
    """Collective over vLLM's workers. Raises NoPlan on all of a server's workers, or on none."""
    parallel, tensors = config.parallel_config, stored.manifest
    if getattr(parallel, "enable_elastic_ep", False):
        raise NoPlan("its workers can change")  # and a new worker would be alone in the collective
    needs: slicing.Needs | NoPlan
    try:
        _require_plannable(config, model, device, tensors)
        trace = _trace(config, model, device, tensors)
        boxes = (trace.plan.get_boxes(info.name) for info in tensors)
        needs = {index: own for index, own in enumerate(boxes) if own}
    except NoPlan as reason:
        needs = reason.with_traceback(None)
    world, server = get_world_group(), _first_replica_of_server(parallel)
    everyone: list[Any] = [None] * world.world_size
    torch.distributed.all_gather_object(everyone, (server, needs), group=world.cpu_group)
    ours = {rank: each for rank, (theirs, each) in enumerate(everyone) if theirs == server}
    for each in ours.values():
        if isinstance(each, NoPlan):
            raise each
    shapes = [info.shape for info in tensors]
    slices = slicing.slices_of(list(ours).index(world.rank_in_group), shapes, list(ours.values()))
    own = [(tensors[i], box) for i, box in slices]
    return WorkerPlan(model, trace.plan, own, stored.draft, trace.repacked, device)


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


def _require_plannable(
    config: Any, model: Any, device: torch.device, tensors: Sequence[TensorInfo]
) -> None:
    if not hasattr(reload, "plan_loads"):
        raise NoPlan(f"vLLM {vllm.__version__} records no load plan")
    if not tensors:
        raise NoPlan("its checkpoint is not safetensors in a folder or in the Hugging Face cache")
    if config.lora_config is not None:
        raise NoPlan("it serves LoRA adapters")
    if device.type not in ("cpu", "cuda"):
        raise NoPlan(f"it runs on {device.type}")
    if device.type == "cpu" and hasattr(torch.ops._C, "create_onednn_mm_handler"):
        raise NoPlan("its CPU kernels repack the weights")
    loader = model_loader.get_model_loader(config.load_config)
    if not isinstance(loader, model_loader.DefaultModelLoader | model_loader.DummyModelLoader):
        raise NoPlan(f"it has --load-format {config.load_config.load_format}")
    try:
        if device.type == "cuda":
            _native.require_gpu(device.index)
        reload.check_plannable(model)
    except (Error, RuntimeError) as refusal:
        raise NoPlan(str(refusal)) from None


def _trace(config: Any, model: Any, device: torch.device, tensors: list[TensorInfo]) -> _Trace:
    """vLLM plans only within a reload, so this loads the checkpoint a second time."""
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
        views = {name: _sample_of(held[name].data) for name in written}
        before = {name: view.clone() for name, view in views.items()}
        reload.finish_reload(model, config.model_config, device)
    if changed := layouts.items() - _layouts_of(model).items():
        raise EngineError(
            f"vLLM's direct reload does not restore the shape of {min(changed)[0]}, so no update "
            "would be right. Start vLLM with VLLM_RELOAD_MODE=layerwise"
        )
    if plan is None:
        raise NoPlan(failure)
    # Whether quantised weights are rescaled can depend on their values.
    repacked = {
        name
        for name, view in views.items()
        if view.element_size() == 1 or "scale" in name or not torch.equal(view, before[name])
    }
    return _Trace(plan, repacked)


def _layouts_of(model: Any) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (each.shape, each.dtype) for name, each in model.named_parameters()}


def _sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """An odd step meets every position within the tiles that kernels reorder weights by."""
    return tensor[tuple(slice(None, None, extent // _SAMPLES | 1) for extent in tensor.shape)]
