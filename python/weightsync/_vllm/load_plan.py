"""Places a worker's slices as vLLM's own load plan says."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload

from weightsync._errors import EngineError
from weightsync._model.tensors import DTYPES
from weightsync._native import TensorInfo
from weightsync._plugin.placement import Pieces, Placement, whole_tensors
from weightsync._plugin.slicing import Box, extents_of, within


def parameters_written_by(entry: Any) -> Iterator[str]:
    """`entry` is that of one tensor in vLLM's LoadPlan."""
    for write in entry.writes or ():
        yield f"{write.module}.{write.tensor}".removeprefix(".")


def tensors_of(model: Any) -> dict[str, torch.Tensor]:
    held = dict(model.named_parameters(remove_duplicate=False))
    return held | dict(model.named_buffers(remove_duplicate=False))


@contextlib.contextmanager
def keeping_parameters(model: Any) -> Iterator[None]:
    """Copies into the old parameter what a loader has put in a new one.

    vLLM's transformers backend replaces the head's bias, after which vLLM refuses to reload.
    """
    before = [(module, dict(module._parameters)) for module in model.modules()]
    try:
        yield
    finally:
        for module, parameters in before:
            for name, old in parameters.items():
                new = module._parameters.get(name)
                if (
                    old is not None
                    and new is not None
                    and new is not old
                    and new.shape == old.shape
                ):
                    old.data.copy_(new.data)
                    module._parameters[name] = old


class LoaderPlacement(Placement):
    """Gives the staged tensors to vLLM's loader."""

    def __init__(self, manifest: Sequence[TensorInfo], device: torch.device) -> None:
        self._positions = {info.name: (i, info) for i, info in enumerate(manifest)}
        self._device = device

    def finish(self, model: Any, pieces: Pieces) -> None:
        if pieces:
            staged = [info for _, info in sorted(self._positions[name] for name in pieces)]
            with keeping_parameters(model):
                model.load_weights(whole_tensors(staged, pieces, self._device))


class PlannedPlacement(LoaderPlacement):
    """Has vLLM make the plan again if a model moves a parameter."""

    def __init__(
        self,
        model: Any,
        plan: Any,
        repacked: set[str],
        manifest: Sequence[TensorInfo],
        device: torch.device,
    ) -> None:
        super().__init__(manifest, device)
        self._plan, self._repacked = plan, repacked
        entries = plan.entries.values()
        held = tensors_of(model)
        targets = {id(held[name]) for entry in entries for name in parameters_written_by(entry)}
        self._written = {name for name, each in held.items() if id(each) in targets}  # with aliases
        self._storages = self._storages_in(model)

    def _storages_in(self, model: Any) -> dict[str, int]:
        held = tensors_of(model)
        return {name: held[name].untyped_storage().data_ptr() for name in self._written}

    def follow(self, model: Any) -> bool:
        """Some models move a parameter in their first forward pass."""
        if (storages := self._storages_in(model)) == self._storages:
            return False
        entries = self._plan.entries.values()
        with keeping_parameters(model):
            plan = reload.plan_loads(
                model, [base.ParamMeta(e.name, e.dtype, e.shape) for e in entries]
            )
        if any(plan.get_boxes(each.name) != each.boxes for each in entries):
            raise EngineError("vLLM's loader now reads other slices than when vLLM started")
        self._repacked |= {name for name in storages if storages[name] != self._storages[name]}
        self._plan, self._storages = plan, storages
        return True

    def copies_from(
        self, info: TensorInfo, box: Box, staged: torch.Tensor
    ) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
        if (parts := self._plan.get_dest(info.name)) is None:
            return None
        inside = ((to, within(part, box)) for part, to in parts)
        return [(to, staged[index].view(to.shape)) for to, index in inside if index is not None]

    def finish(self, model: Any, pieces: Pieces) -> None:
        for name in self._written:
            reload.direct.mark_loaded(model, name)
        super().finish(model, pieces)

    def served_view(self, info: TensorInfo, box: Box) -> torch.Tensor | None:
        if self._repacked.isdisjoint(parameters_written_by(self._plan.entries[info.name])):
            for part, to in self._plan.get_dest(info.name) or ():
                if (part, list(to.shape), to.dtype) == (box, extents_of(box), DTYPES[info.dtype]):
                    view: torch.Tensor = to
                    return view
        return None
