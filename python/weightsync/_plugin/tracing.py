"""Finds a worker's slices, and where they go, by running the model's own `load_weights`.

A tensor is *direct* if the loader only copies views of it into parameters that it does nothing else
with. A version repeats those copies. Every other tensor is *fed* to the loader with each version,
but the worker still receives only the boxes that the loader reads.
"""

import contextlib
import dataclasses
import gc
import inspect
import logging
import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from weightsync._engine.loaders import Named
from weightsync._native import TensorInfo
from weightsync._plugin.recording import Copy, Recorder, Target
from weightsync._plugin.slicing import Box

Call = tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]

_CLEARING = re.compile("(clear|reset|invalidate).*cache|cache_clear")

_log = logging.getLogger("weightsync")


@dataclasses.dataclass(frozen=True)
class Trace:
    """Tensors are known by their positions in the manifest."""

    boxes: dict[int, list[Box]]
    direct: dict[int, list[Copy]]
    fed: list[int] | None  # None if a version need not call the loader at all
    targets: list[Target]  # all that the loader is known to write or read
    deferred: list[Call] | None = None
    """The loader's calls of its post-processing method. None if the loader must make them."""


def trace_reads(model: Any, manifest: Sequence[TensorInfo]) -> Trace:
    """Returns a trace in which all tensors are fed."""
    return _Run(model, manifest, range(len(manifest)), "").feeding_all()


def trace_copies(model: Any, manifest: Sequence[TensorInfo], post_processing: str) -> Trace:
    """`post_processing` names the method that a loader calls last, to derive further weights."""
    run = _Run(model, manifest, range(len(manifest)), post_processing)
    if not run.is_repeatable or _clears_a_cache(model):
        return run.feeding_all()
    fed, computed = _fed_in(run.recorder)
    direct = {i: copies for i, copies in run.recorder.copies.items() if i not in fed}
    if fed or computed:
        # A loader may behave differently if it gets only some of the tensors.
        partial = _Run(model, manifest, sorted(fed), post_processing, is_partial=True)
        is_alike = partial.boxes() == {i: own for i, own in run.boxes().items() if i in fed}
        touched = {each.name for each in partial.targets()}
        if not (partial.is_repeatable and is_alike and touched == {each.name for each in computed}):
            return run.feeding_all()
    return Trace(
        run.boxes(), direct, sorted(fed) if fed or computed else None, run.targets(), run.deferred
    )


def _clears_a_cache(model: Any) -> bool:
    """A recording cannot see a loader clear a Python cache, but the names in its code show it."""
    loaders = {getattr(type(each), "load_weights", None) for each in model.modules()}
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in loaders if each)
    return any(_CLEARING.search(name) for code in codes if code for name in code.co_names)


def _fed_in(recorder: Recorder) -> tuple[set[int], set[Target]]:
    """Also returns the targets that are left to the loader. No direct tensor writes to those."""
    writers: dict[Target, list[int]] = defaultdict(list)
    elements: Counter[Target] = Counter()
    for index, copies in recorder.copies.items():
        for copy in copies:
            writers[copy.target].append(index)
            elements[copy.target] += math.prod(copy.destination.sizes)
    overwritten = {each for each, count in elements.items() if count > math.prod(each.layout.shape)}
    computed, fed = recorder.computed | overwritten, set()
    waiting = [*recorder.other_reads, *(i for target in computed for i in writers[target])]
    while waiting:
        fed.add(index := waiting.pop())
        for copy in recorder.copies.get(index, ()):
            if copy.target not in computed:
                computed.add(copy.target)
                waiting += writers[copy.target]
    return fed, computed


class _Run:
    """One recording of the loader. It leaves the model as it was."""

    def __init__(
        self,
        model: Any,
        manifest: Sequence[TensorInfo],
        indices: Sequence[int],
        post_processing: str,
        is_partial: bool = False,
    ) -> None:
        self.recorder, self._manifest = Recorder(model, manifest), manifest
        self.deferred: list[Call] = []
        self.is_repeatable = True
        self._waiting, self._failed_kinds = deque(indices), set[str]()
        self._last: int | None = None
        self._uses_before_deferred = 0
        with _restoring_attributes(model), intercepting(model, post_processing, self._defer):
            while not self._load(model) and self._waiting:
                pass
            gc.collect()
            for index in (*self.recorder.sources_in_use(), *self._waiting):
                self.recorder.read_whole(index)
        has_tensors = any(torch.is_tensor(each) for each in tree_leaves(self.deferred))
        if self.deferred and (has_tensors or self.recorder.uses > self._uses_before_deferred):
            self.is_repeatable = False
        if not is_partial and self._has_unwritten_matrix():
            for index in set(indices) - self.boxes().keys():
                self.recorder.read_whole(index)

    def _defer(self, call: Call) -> None:
        if not self.deferred:
            self._uses_before_deferred = self.recorder.uses
        self.deferred.append(call)

    def _load(self, model: Any) -> bool:
        """Returns False if the loader has failed, and should go on with the remaining tensors."""
        self._last = None
        try:
            with self.recorder.recording():
                model.load_weights(self._tensors())
            return True
        except Exception:
            _log.debug("the loader cannot be traced past a tensor", exc_info=True)
            self.is_repeatable = False
            for index in self.recorder.sources_in_use():  # the traceback still holds its variables
                self.recorder.read_whole(index)
            if self._last is None:
                return True
            self._failed_kinds.add(self._kind_of(self._last))
            self.recorder.read_whole(self._last)
            return False

    def _tensors(self) -> Iterator[Named]:
        while self._waiting:
            index = self._waiting.popleft()
            if self._failed_kinds and self._kind_of(index) in self._failed_kinds:
                self.recorder.read_whole(index)
                continue
            self._last = index
            yield self._manifest[index].name, self.recorder.source(index)

    def _kind_of(self, index: int) -> str:
        return re.sub(r"\d+", "", self._manifest[index].name)

    def _has_unwritten_matrix(self) -> bool:
        """If so, the loader may have passed over a tensor only because it has no data."""
        touched = set(self.targets())
        return any(
            each not in touched
            and sum(extent > 1 for extent in each.layout.shape) > 1
            and each.layout.dtype.is_floating_point
            and each.attribute.endswith("weight")
            and each.attribute in each.module._parameters
            for each in self.recorder.targets()
        )

    def boxes(self) -> dict[int, list[Box]]:
        found: dict[int, set[Box]] = defaultdict(set)
        for index, copies in self.recorder.copies.items():
            found[index].update(copy.box for copy in copies)
        for index, boxes in self.recorder.other_reads.items():
            found[index].update(boxes)
        return {index: sorted(boxes) for index, boxes in found.items()}

    def targets(self) -> list[Target]:
        written = {copy.target for copies in self.recorder.copies.values() for copy in copies}
        touched = written | self.recorder.computed
        return [each for each in self.recorder.targets() if each in touched]

    def feeding_all(self) -> Trace:
        return Trace(self.boxes(), {}, list(range(len(self._manifest))), self.targets())


@contextlib.contextmanager
def intercepting(model: Any, method: str, take: Callable[[Call], None]) -> Iterator[None]:
    """Calls of that method, on any module, go to `take`."""
    modules = [each for each in model.modules() if method and hasattr(type(each), method)]
    for module in modules:
        vars(module)[method] = lambda *given, _on=module, **named: take((_on, given, named))
    try:
        yield
    finally:
        for module in modules:
            del vars(module)[method]


@contextlib.contextmanager
def _restoring_attributes(model: Any) -> Iterator[None]:
    """Undoes assignments to modules and parameters, and changes to their containers."""
    containers: list[Any] = [vars(each) for each in (*model.modules(), *model.parameters())]
    containers += [
        value for each in containers for value in each.values() if type(value) in (dict, list, set)
    ]
    saved = [each.copy() for each in containers]
    try:
        yield
    finally:
        for container, contents in zip(containers, saved, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
