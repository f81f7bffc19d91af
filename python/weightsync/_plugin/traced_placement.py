"""Loads a worker's slices as a trace of the model's loader says."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from weightsync._errors import EngineError
from weightsync._model.tensors import DTYPES
from weightsync._native import TensorInfo
from weightsync._plugin.placement import (
    Pieces,
    Placement,
    may_be_rescaled,
    sample_of,
    whole_tensors,
)
from weightsync._plugin.recording import Copy, Layout, Target
from weightsync._plugin.slicing import Box, extents_of, whole_box
from weightsync._plugin.tracing import Trace, intercepting


class TracedPlacement(Placement):
    """The engine's post-processing may replace the targets, so each load looks them up again."""

    def __init__(
        self,
        trace: Trace,
        manifest: Sequence[TensorInfo],
        device: torch.device,
        post_processing: str = "",
    ) -> None:
        self._trace, self._device, self._post_processing = trace, device, post_processing
        self._fed = [manifest[index] for index in trace.fed or ()]
        self._fed_names = {manifest[i].name for i in trace.fed or () if i in trace.boxes}
        self._copies: dict[str, dict[Box, list[Copy]]] = {}
        for index, copies in trace.direct.items():
            by_box = self._copies[manifest[index].name] = defaultdict(list)
            for copy in copies:
                by_box[copy.box].append(copy)
        self._direct = list({each.target: 0 for own in trace.direct.values() for each in own})
        self._found: dict[Target, torch.Tensor] = {}  # the memory of the last load
        self._samples: dict[Target, torch.Tensor] = {}
        self._unchanged: set[Target] | None = None  # by post-processing. The first load shows it.
        self.is_ready = not self._direct

    def changed_targets(self) -> list[Target]:
        """Returns the targets that no longer have the layout which the loader was traced with."""
        return [each for each in self._trace.targets if _as_traced(each) is None]

    def deleted_targets(self, model: Any) -> list[Target]:
        modules = set(model.modules())
        return [each for each in self._trace.targets if each.module not in modules]

    def follow(self, model: Any) -> bool:
        found = {}
        for target in self._direct:
            if (tensor := _as_traced(target)) is None:
                raise EngineError(f"the engine has not restored {target.name} for loading")
            found[target] = tensor.data
        has_moved = found.keys() != self._found.keys() or any(
            tensor.data_ptr() != self._found[target].data_ptr() for target, tensor in found.items()
        )
        self._found, self.is_ready = found, True
        return has_moved

    def copies_from(
        self, info: TensorInfo, box: Box, staged: torch.Tensor
    ) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
        if info.name in self._fed_names:
            return None
        return [
            (
                copy.destination.into(self._found[copy.target]),
                copy.source.into_slice(staged, info.shape),
            )
            for copy in self._copies_in(info, box)
        ]

    def _copies_in(self, info: TensorInfo, box: Box) -> list[Copy]:
        by_box = self._copies.get(info.name, {})
        if box == whole_box(info.shape):
            return [copy for copies in by_box.values() for copy in copies]
        return by_box.get(box, [])

    def finish(self, model: Any, pieces: Pieces) -> None:
        if self._unchanged is None:
            self._samples = {each: sample_of(self._found[each]).clone() for each in self._direct}
        if self._trace.fed is not None:
            method = "" if self._trace.deferred is None else self._post_processing
            with intercepting(model, method, lambda call: None):
                model.load_weights(whole_tensors(self._fed, pieces, self._device))
        for module, arguments, options in self._trace.deferred or ():
            getattr(module, self._post_processing)(*arguments, **options)

    @contextlib.contextmanager
    def keeping_addresses(self) -> Iterator[None]:
        """Surrounds a load and its post-processing. CUDA graphs hold the targets' addresses."""
        before = [(each, each.tensor()) for each in self._trace.targets]
        served = [(each, tensor.data) for each, tensor in before if tensor is not None]
        yield
        for target, old in served:
            new = target.tensor()
            if new is None or new.data_ptr() == old.data_ptr() or Layout.of(new) != Layout.of(old):
                continue
            new.data = old.copy_(new.data)
        if self._unchanged is None:
            self._unchanged = {each for each in self._direct if self._is_unchanged(each)}
            self._samples = {}

    def _is_unchanged(self, target: Target) -> bool:
        tensor = _as_traced(target)
        if tensor is None or may_be_rescaled(target.name, tensor):
            return False
        return torch.equal(sample_of(tensor), self._samples[target])

    def served_view(self, info: TensorInfo, box: Box) -> torch.Tensor | None:
        held = torch.empty(extents_of(box), device="meta")
        for copy in self._copies_in(info, box):
            tensor = _as_traced(copy.target) if copy.target in (self._unchanged or ()) else None
            if tensor is None or tensor.dtype != DTYPES[info.dtype] or copy.box != box:
                continue
            source = copy.source.into_slice(held, info.shape)
            if source.is_contiguous() and source.squeeze().shape == held.squeeze().shape:
                return copy.destination.into(tensor.data).view(held.shape)
        return None


def _as_traced(target: Target) -> torch.Tensor | None:
    tensor = target.tensor()
    return tensor if tensor is not None and Layout.of(tensor) == target.layout else None
