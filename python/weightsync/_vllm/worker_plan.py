"""A worker's slices, and where vLLM's load plan puts each of them."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from vllm.model_executor.model_loader import reload

from weightsync._engine.loaders import Named, StagedVersion
from weightsync._model.tensors import DTYPES, view_of
from weightsync._native import Pages, Region, TensorInfo, TensorView
from weightsync._vllm.slicing import Box, extents_of, within

_CACHED_BUFFERS = 3  # an engine that maps the trainer's snapshots moves between them


def parameters_written_by(entry: Any) -> Iterator[str]:
    """`entry` is that of one tensor in vLLM's LoadPlan."""
    for write in entry.writes or ():
        yield f"{write.module}.{write.tensor}".removeprefix(".")


class _Copies(NamedTuple):
    """The copies out of one staging buffer. They do not keep it alive."""

    batches: list[tuple[list[torch.Tensor], list[torch.Tensor]]]  # destinations, and sources
    unplaced: list[Named]  # whole tensors, for vLLM's loader


class WorkerPlan:
    """Has one slot for each slice. vLLM's parameters never move, so it holds for all versions."""

    def __init__(
        self,
        plan: Any,
        slices: list[tuple[TensorInfo, Box]],
        repacked: set[str],
        device: torch.device,
    ) -> None:
        self._plan, self._slices, self._repacked, self.device = plan, slices, repacked, device
        self.manifest = [info for info, _ in slices]
        self.regions = [Region([start for start, _ in box], extents_of(box)) for _, box in slices]
        entries = plan.entries.values()
        self.written = {name for entry in entries for name in parameters_written_by(entry)}
        self._copies: dict[Hashable, _Copies] = {}

    def sizes(self) -> list[int]:
        """The bytes of each slot."""
        return [
            torch.Size(extents_of(box)).numel() * DTYPES[info.dtype].itemsize
            for info, box in self._slices
        ]

    def prepare(self, version: StagedVersion) -> "StagedSlices":
        pages = version.pages
        key = pages.address, pages.size, pages.is_on_gpu, tuple(version.offsets)
        copies = self._copies.pop(key, None) or self._copies_from(version)
        self._copies[key] = copies
        if len(self._copies) > _CACHED_BUFFERS:
            del self._copies[next(iter(self._copies))]
        return StagedSlices(self, pages, copies)

    def _copies_from(self, version: StagedVersion) -> _Copies:
        staged = version.tensors(self.gpu, owns_pages=False)
        batches: dict[Hashable, tuple[list[torch.Tensor], list[torch.Tensor]]]
        batches, unplaced = defaultdict(lambda: ([], [])), []
        for (info, box), tensor in zip(self._slices, staged, strict=True):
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
        return _Copies(list(batches.values()), unplaced)

    @property
    def gpu(self) -> int:
        return -1 if self.device.type == "cpu" else self.device.index

    @functools.cached_property
    def served_views(self) -> list[TensorView]:
        """For each slot, the memory that vLLM serves it from. It is empty if that is repacked."""
        return [self._served_view(info, box) for info, box in self._slices]

    def _served_view(self, info: TensorInfo, box: Box) -> TensorView:
        if self._repacked.isdisjoint(parameters_written_by(self._plan.entries[info.name])):
            for part, to in self._plan.get_dest(info.name) or ():
                if (part, list(to.shape), to.dtype) == (box, extents_of(box), DTYPES[info.dtype]):
                    return view_of(to, info.name)
        return TensorView(0, info.dtype, [0], [1], self.gpu)


@dataclasses.dataclass(frozen=True)
class StagedSlices:
    """A worker's part of a verified version. The buffer is not reused while this object lives."""

    plan: WorkerPlan
    pages: Pages
    copies: _Copies

    @torch.no_grad()
    def load_into(self, model: Any) -> None:
        for destinations, sources in self.copies.batches:
            torch._foreach_copy_(destinations, sources, non_blocking=True)
        for name in self.plan.written:
            reload.direct.mark_loaded(model, name)
        if self.copies.unplaced:  # the loader may modify what it gets
            device = self.plan.device
            model.load_weights((n, each.to(device, copy=True)) for n, each in self.copies.unplaced)

    def unmap(self) -> None:
        """The slices are this worker's own, so there is no mapping to drop."""
