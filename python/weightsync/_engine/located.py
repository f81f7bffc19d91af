"""Where an engine's slots were found, and what is derived from that for every version."""

import functools
from collections.abc import Sequence

from weightsync._engine import outside_views
from weightsync._errors import Error
from weightsync._model.peft.adapters import Change
from weightsync._model.tensors import DTYPES
from weightsync._native import Fingerprint, SlotViews, TensorView, detach_from_files


class Located:
    """The result of one walk of an engine's model.

    `fingerprint` is None if the model changed during the walk. With `is_repeatable`, an unchanged
    fingerprint proves that the slots are where they were.
    """

    def __init__(
        self,
        names: Sequence[str],
        views: list[TensorView],
        fingerprint: Fingerprint | None,
        is_repeatable: bool,
    ) -> None:
        self._names = names
        self._views = views
        self.views = SlotViews(views)
        self._fingerprint = fingerprint
        self._is_repeatable = is_repeatable
        self.storages: outside_views.Storages | None = None
        """For flips. It is kept only if the storages are weightsync's own."""
        self.adapter_changes: list[tuple[str, Sequence[Change]]] | None = None
        """What the active adapter adds to each tensor, once that has been asked for."""

    def still_holds(self, model: object) -> bool:
        fingerprint = self._fingerprint
        return self._is_repeatable and fingerprint is not None and fingerprint.is_unchanged(model)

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
