"""Where an engine's slots were found, and what is derived from that for every version."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from weightsync._errors import Error
from weightsync._model.tensors import DTYPES
from weightsync._native import Fingerprint, SlotViews, TensorView, detach_from_files


@dataclasses.dataclass
class WalkRecord:
    """The tensors and addresses that one walk of an engine's model has read."""

    objects: list[Any] = dataclasses.field(default_factory=list)
    tensors: list[Any] = dataclasses.field(default_factory=list)
    views: list[TensorView] = dataclasses.field(default_factory=list)  # one for each tensor
    is_repeatable: bool = True
    """Whether an unchanged fingerprint proves that another walk would find the same."""
    quantised: set[str] = dataclasses.field(default_factory=set)
    """The names of the codes and scales of quantised weights. Some of those may be copies."""

    def are_all_in(self, fingerprint: Fingerprint) -> bool:
        """False if the walk saw a tensor, or memory, that was in the model only for a moment."""
        has_objects = fingerprint.has_objects(self.objects)
        return has_objects and fingerprint.has_views(self.tensors, self.views)


class LocatedSlots:
    """The result of one walk of an engine's model.

    `fingerprint` is None if the model changed during the walk.
    """

    def __init__(
        self,
        names: Sequence[str],
        views: list[TensorView],
        fingerprint: Fingerprint | None,
        found: WalkRecord,
    ) -> None:
        self._names = names
        self._views = views
        self.views = SlotViews(views)
        self._fingerprint = fingerprint
        self._is_repeatable = found.is_repeatable
        self._may_have_copies = bool(found.quantised)

    def still_holds(self, model: object, is_paused: bool) -> bool:
        """A walk makes the copies again for each version. The pause does not read them."""
        if not self._is_repeatable or (self._may_have_copies and not is_paused):
            return False
        return self._fingerprint is not None and self._fingerprint.is_unchanged(model)

    def has_same_tensors(self, model: object) -> bool:
        """Whether the model has the same modules and tensors, wherever their memory is now."""
        return self._fingerprint is not None and self._fingerprint.has_same_structure(model)

    def make_writable(self) -> None:
        """Detaches any tensor that lies in a memory-mapped file from that file."""
        if self._spans_on_host:
            detach_from_files(self._spans_on_host)

    @functools.cached_property
    def _spans_on_host(self) -> list[tuple[int, int]]:
        spans = []
        for name, view in zip(self._names, self._views, strict=True):
            shape, strides = view.shape, view.strides
            if 0 in shape:
                continue
            reaches = [(extent - 1) * step for extent, step in zip(shape, strides, strict=True)]
            if any(reach == 0 and extent > 1 for extent, reach in zip(shape, reaches, strict=True)):
                raise Error(f"{name} is an expanded view, which cannot be written; clone it")
            if view.device < 0:
                spans.append((view.address, (sum(reaches) + 1) * DTYPES[view.dtype].itemsize))
        return spans
