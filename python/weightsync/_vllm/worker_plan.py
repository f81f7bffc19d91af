"""A worker's slices, and where vLLM's load plan puts each of them."""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload

from weightsync._engine.loaders import Named, StagedVersion
from weightsync._errors import EngineError, Mismatch
from weightsync._model.tensors import DTYPES, view_of
from weightsync._native import Region, TensorInfo, TensorView
from weightsync._vllm.slicing import Box, extents_of, within

# Checkpoints repeat these for the draft, but vLLM gives the draft the main model's.
_SHARED_WITH_TARGET = ".embed_tokens.weight", ".shared_head.head.weight"
_CACHED_BUFFERS = 3  # an engine that maps the trainer's snapshots moves between them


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


class _Copies(NamedTuple):
    """The copies out of one staging buffer. They do not keep it alive."""

    batches: list[tuple[list[torch.Tensor], list[torch.Tensor]]]  # destinations, and sources
    unplaced: list[Named]  # whole tensors, for vLLM's loader
    draft: list[Named]


class WorkerPlan:
    """Has one slot for each slice. It is made again if a model moves a parameter.

    After those come optional slots for the whole tensors of a draft model.
    """

    def __init__(
        self,
        model: Any,
        plan: Any,
        slices: list[tuple[TensorInfo, Box]],
        draft: list[TensorInfo],
        repacked: set[str],
        device: torch.device,
    ) -> None:
        self._plan, self._slices, self._repacked, self.device = plan, slices, repacked, device
        self._draft = draft
        self.manifest = [info for info, _ in slices] + draft
        self.regions = [Region([start for start, _ in box], extents_of(box)) for _, box in slices]
        self.regions += [Region([0] * len(info.shape), info.shape) for info in draft]
        entries = plan.entries.values()
        held = tensors_of(model)
        targets = {id(held[name]) for entry in entries for name in parameters_written_by(entry)}
        self.written = {name for name, each in held.items() if id(each) in targets}  # with aliases
        self._copies: dict[Hashable, _Copies] = {}
        self._storages = self._storages_in(model)

    def _storages_in(self, model: Any) -> dict[str, int]:
        held = tensors_of(model)
        return {name: held[name].untyped_storage().data_ptr() for name in self.written}

    def follow(self, model: Any) -> None:
        """Call it within a reload. Some models move a parameter in their first forward pass."""
        if (storages := self._storages_in(model)) == self._storages:
            return
        entries = self._plan.entries.values()
        with keeping_parameters(model):
            plan = reload.plan_loads(
                model, [base.ParamMeta(e.name, e.dtype, e.shape) for e in entries]
            )
        if any(plan.get_boxes(each.name) != each.boxes for each in entries):
            raise EngineError("vLLM's loader now reads other slices than when vLLM started")
        self._repacked |= {name for name in storages if storages[name] != self._storages[name]}
        self._plan, self._storages, self._copies = plan, storages, {}
        vars(self).pop("served_views", None)

    def sizes(self) -> list[int]:
        """The bytes of each slice."""
        return [
            torch.Size(extents_of(box)).numel() * DTYPES[info.dtype].itemsize
            for info, box in self._slices
        ]

    def prepare(self, version: StagedVersion) -> "StagedSlices":
        """Builds the copies before the pause."""
        return StagedSlices(self, version, bool(self.copies_for(version).draft))

    def copies_for(self, version: StagedVersion) -> _Copies:
        pages = version.pages
        key = pages.address, pages.size, pages.is_on_gpu, tuple(version.offsets), *version.kept
        copies = self._copies.pop(key, None) or self._copies_from(version)
        self._copies[key] = copies
        if len(self._copies) > _CACHED_BUFFERS:
            self._copies.pop(next(iter(self._copies)), None)
        return copies

    def _copies_from(self, version: StagedVersion) -> _Copies:
        staged = version.tensors(self.gpu, owns_pages=False)
        batches: dict[Hashable, tuple[list[torch.Tensor], list[torch.Tensor]]]
        batches, unplaced = defaultdict(lambda: ([], [])), []
        for (info, box), tensor in zip(self._slices, staged, strict=False):
            if (parts := self._plan.get_dest(info.name)) is None:
                unplaced.append((info.name, tensor))
            for part, to in parts or ():
                if (index := within(part, box)) is None:
                    continue
                source = tensor[index].view(to.shape)
                # torch copies a batch in one kernel only if all its tensors are alike in this.
                kind = to.dtype, source.dtype, to.is_contiguous() and source.is_contiguous()
                batches[kind][0].append(to)
                batches[kind][1].append(source)
        return _Copies(list(batches.values()), unplaced, self._draft_in(staged, set(version.kept)))

    def _draft_in(self, staged: list[torch.Tensor], kept: set[int]) -> list[Named]:
        slots = list(enumerate(self._draft, len(self._slices)))
        draft = [(info.name, staged[i]) for i, info in slots if i not in kept]
        for i, info in slots if draft else ():
            if i in kept and not info.name.endswith(_SHARED_WITH_TARGET):
                raise Mismatch(
                    f"the version has {draft[0][0]} of vLLM's draft model, but not {info.name}. "
                    "Publish all of the draft, or skip all of it"
                )
        return draft

    @property
    def gpu(self) -> int:
        return -1 if self.device.type == "cpu" else self.device.index

    @functools.cached_property
    def served_views(self) -> list[TensorView]:
        """For each slot, the memory that vLLM serves it from. It is empty if that is repacked."""
        views = [self._served_view(info, box) for info, box in self._slices]
        return views + [self._no_view(info) for info in self._draft]

    def _served_view(self, info: TensorInfo, box: Box) -> TensorView:
        if self._repacked.isdisjoint(parameters_written_by(self._plan.entries[info.name])):
            for part, to in self._plan.get_dest(info.name) or ():
                if (part, list(to.shape), to.dtype) == (box, extents_of(box), DTYPES[info.dtype]):
                    return view_of(to, info.name)
        return self._no_view(info)

    def _no_view(self, info: TensorInfo) -> TensorView:
        return TensorView(0, info.dtype, [0], [1], self.gpu)


@dataclasses.dataclass(frozen=True)
class StagedSlices:
    """A worker's part of a verified version. The buffer is not reused while this object lives."""

    plan: WorkerPlan
    version: StagedVersion
    has_draft: bool

    @torch.no_grad()
    def load_into(self, model: Any) -> None:
        self.plan.follow(model)
        copies = self.plan.copies_for(self.version)
        for destinations, sources in copies.batches:
            torch._foreach_copy_(destinations, sources, non_blocking=True)
        for name in self.plan.written:
            reload.direct.mark_loaded(model, name)
        if copies.unplaced:
            self._feed(model, copies.unplaced)

    @torch.no_grad()
    def load_draft_into(self, model: Any) -> None:
        self._feed(model, self.plan.copies_for(self.version).draft)

    def _feed(self, model: Any, tensors: list[Named]) -> None:
        """Passes copies, as the loader may modify what it gets."""
        with keeping_parameters(model):
            model.load_weights(
                (name, each.to(self.plan.device, copy=True)) for name, each in tensors
            )

    def unmap(self) -> None:
        """The slices are this worker's own, so there is no mapping to drop."""
