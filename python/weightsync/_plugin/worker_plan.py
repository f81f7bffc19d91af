"""A worker's slots, and the copies that load a staged version from them."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from weightsync._engine.loaders import StagedVersion
from weightsync._errors import Mismatch
from weightsync._model.tensors import DTYPES, view_of
from weightsync._native import Region, TensorInfo, TensorView
from weightsync._plugin.placement import Pieces, Placement
from weightsync._plugin.slicing import Box, Needs, extents_of, slices_of

# Checkpoints repeat these for the draft, but engines give the draft the main model's.
SHARED_WITH_TARGET = ".embed_tokens.weight", ".shared_head.head.weight"
_CACHED_BUFFERS = 3  # an engine that maps the trainer's snapshots moves between them


class _Copies(NamedTuple):
    """The copies out of one staging buffer. They do not keep it alive."""

    batches: list[tuple[list[torch.Tensor], list[torch.Tensor]]]  # destinations, and sources
    pieces: Pieces


class ModelSlices:
    """A worker's slices of one model: the main model, or its draft."""

    def __init__(self, placement: Placement, slices: list[tuple[TensorInfo, Box]]) -> None:
        self.placement, self.slices = placement, slices
        self._copies: dict[Hashable, _Copies] = {}

    @classmethod
    def of_worker(
        cls, placement: Placement, tensors: list[TensorInfo], worker: int, needs: Sequence[Needs]
    ) -> "ModelSlices":
        own = slices_of(worker, [info.shape for info in tensors], needs)
        return cls(placement, [(tensors[index], box) for index, box in own])

    def copies_for(self, version: StagedVersion, first: int, gpu: int) -> _Copies:
        """`first` is the position of this model's first slot."""
        pages = version.pages
        key = pages.address, pages.size, pages.is_on_gpu, tuple(version.offsets), *version.kept
        copies = self._copies.pop(key, None) or self._copies_from(version, first, gpu)
        self._copies[key] = copies
        if len(self._copies) > _CACHED_BUFFERS:
            self._copies.pop(next(iter(self._copies)), None)
        return copies

    def _copies_from(self, version: StagedVersion, first: int, gpu: int) -> _Copies:
        staged, kept = version.tensors(gpu, owns_pages=False), set(version.kept)
        batches: dict[Hashable, tuple[list[torch.Tensor], list[torch.Tensor]]]
        batches, pieces = defaultdict(lambda: ([], [])), defaultdict(list)
        for slot, (info, box) in enumerate(self.slices, first):
            if slot in kept:
                continue
            if (pairs := self.placement.copies_from(info, box, staged[slot])) is None:
                pieces[info.name].append((box, staged[slot]))
            for to, source in pairs or ():
                # torch copies a batch in one kernel only if all its tensors are alike in this.
                kind = to.dtype, source.dtype, to.is_contiguous() and source.is_contiguous()
                batches[kind][0].append(to)
                batches[kind][1].append(source)
        return _Copies(list(batches.values()), dict(pieces))

    @torch.no_grad()
    def load(self, model: Any, version: StagedVersion, first: int, gpu: int) -> None:
        if self.placement.follow(model):
            self._copies = {}
        copies = self.copies_for(version, first, gpu)
        for destinations, sources in copies.batches:
            torch._foreach_copy_(destinations, sources, non_blocking=True)
        self.placement.finish(model, copies.pieces)


class WorkerPlan:
    """Has one slot for each slice of the main model, and then optional slots for the draft's."""

    def __init__(self, main: ModelSlices, draft: ModelSlices, device: torch.device) -> None:
        self.main, self.draft = main, draft
        self.gpu = -1 if device.type == "cpu" else device.index
        slices = main.slices + draft.slices
        self.manifest = [info for info, _ in slices]
        self.regions = [Region([start for start, _ in box], extents_of(box)) for _, box in slices]

    def sizes(self) -> list[int]:
        """The bytes of each slot. The buffer has room for the draft's even in a version without."""
        return [
            torch.Size(extents_of(box)).numel() * DTYPES[info.dtype].itemsize
            for info, box in self.main.slices + self.draft.slices
        ]

    def prepare(self, version: StagedVersion) -> "StagedSlices":
        """Builds the copies before the pause."""
        has_draft = self._has_draft(set(version.kept))
        if self.main.placement.is_ready:
            self.main.copies_for(version, 0, self.gpu)
        if has_draft and self.draft.placement.is_ready:
            self.draft.copies_for(version, len(self.main.slices), self.gpu)
        return StagedSlices(self, version, has_draft)

    def _has_draft(self, kept: set[int]) -> bool:
        slots = list(enumerate(self.draft.slices, len(self.main.slices)))
        present = [info.name for slot, (info, _) in slots if slot not in kept]
        for slot, (info, _) in slots if present else ():
            if slot in kept and not info.name.endswith(SHARED_WITH_TARGET):
                raise Mismatch(
                    f"the version has {present[0]} of the engine's draft model, but not "
                    f"{info.name}. Publish all of the draft, or skip all of it"
                )
        return bool(present)

    def served_views(self) -> list[TensorView]:
        """For each slot, the memory that the engine serves it from, or else an empty view."""
        served = [self.main.placement.served_view(*each) for each in self.main.slices]
        served += [None] * len(self.draft.slices)
        return [
            TensorView(0, info.dtype, [0], [1], self.gpu) if to is None else view_of(to, info.name)
            for info, to in zip(self.manifest, served, strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class StagedSlices:
    """A worker's part of a verified version. The buffer is not reused while this object lives."""

    plan: WorkerPlan
    version: StagedVersion
    has_draft: bool

    def load_into(self, model: Any) -> None:
        self.plan.main.load(model, self.version, 0, self.plan.gpu)

    def load_draft_into(self, model: Any) -> None:
        self.plan.draft.load(model, self.version, len(self.plan.main.slices), self.plan.gpu)

    def unmap(self) -> None:
        """The slices are this worker's own, so there is no mapping to drop."""
