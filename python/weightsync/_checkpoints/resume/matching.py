"""Matches a checkpoint's tensors to a model's, as from_pretrained would."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weightsync._checkpoints.export.whole_model import EXTRA_PREFIX, prefix_of_model
from weightsync._model.hf_layout.conversions import Move
from weightsync._model.hf_layout.load_rules import fixed_renames, loading_transforms
from weightsync._model.hf_layout.names import Names, Naming
from weightsync._model.walk import Walk

Source = str | list[Move]  # a tensor's name, or where its parts are


class NameMatcher:
    """Finds each model tensor in a checkpoint.

    The checkpoint may use the model's names and layouts in memory, or any that transformers loads.
    """

    def __init__(self, walk: Walk, shapes: Mapping[str, Sequence[int]]) -> None:
        """`shapes` has the shape of each of the checkpoint's tensors."""
        self._walk, self._shapes, self._naming = walk, shapes, Naming((), (), ())
        self._naming.prefix = prefix_of_model(walk, self._naming)
        self.prefix = self._own_names.prefix if self._naming.prefix is None else self._naming.prefix
        self.model: Any = walk.modules.get(self.prefix)
        self._base = f"{getattr(self.model, 'base_model_prefix', '')}."
        own = (name for name, *_ in walk.entries if name.startswith(self.prefix))
        self._in_memory = {name.removeprefix(self.prefix): True for name in own}
        # The conversion rules of transformers that this checkpoint needs.
        self._transforms: list[Any] = []
        self._renamed = dict(self._rename_all())
        self.used: set[str] = set()

    def _rename_all(self) -> Iterator[tuple[str, str]]:
        """Yields (model's name, checkpoint's name) for tensors that need at most a rename."""
        transforms = loading_transforms(self.model)
        if transforms is None:
            for key in self._shapes:
                name = key
                for pattern, replacement in fixed_renames(self.model):
                    name = re.sub(pattern, replacement, name, count=1)
                if name != key and (found := self._first_in(self._in_memory, name)):
                    yield found, key
            return
        from transformers import core_model_loading as loading

        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        renamings = [each for each in transforms if each not in converters]
        for key in sorted(self._shapes, key=loading.dot_natural_key):
            name, converter = loading.rename_source_key(
                key, renamings, converters, self._base[:-1], self._in_memory
            )
            if converter is None and name in self._in_memory:
                yield name, key
        self._transforms = [t for t in transforms if not hasattr(t, "was_used") or t.was_used()]

    def _first_in(self, table: Mapping[str, Any], name: str) -> str | None:
        candidates = name, name.removeprefix(self._base), self._base + name
        return next((each for each in candidates if each in table), None)

    @functools.cached_property
    def _own_names(self) -> Names:
        return self._naming.build_names(self._walk)

    @functools.cached_property
    def _names_in_checkpoint(self) -> Names:
        if not self._transforms:
            return self._own_names
        recorded = getattr(self.model, "_weight_conversions", None)
        self.model._weight_conversions = self._transforms
        try:
            return self._naming.build_names(self._walk)
        finally:
            self.model._weight_conversions = recorded

    def source_of(self, name: str) -> Source | None:
        """Finds the model's tensor `name` in the checkpoint, and adds its source to `used`."""
        source = next(filter(None, self._candidates(name)), None)
        self.used.update([source] if isinstance(source, str) else (m.name for m in source or ()))
        return source

    def _candidates(self, name: str) -> Iterator[Source | None]:
        if not name.startswith(self.prefix):
            yield EXTRA_PREFIX + name if EXTRA_PREFIX + name in self._shapes else None
            yield name if name in self._shapes and name not in self._renamed.values() else None
            return
        own = name.removeprefix(self.prefix)
        yield self._renamed.get(own)
        yield self._stored_as(self._names_in_checkpoint, name)
        yield self._stored_as(self._own_names, name)
        yield self._first_in(self._shapes, own)
        yield name if name in self._shapes else None

    def _stored_as(self, names: Names, name: str) -> Source | None:
        if name not in names.moves:
            return self._first_in(self._shapes, names.stored_names(name)[0])
        moves = []
        for move in names.moves[name]:
            key = self._first_in(self._shapes, move.name)
            if key is None or tuple(self._shapes[key]) != move.shape:
                return None
            moves.append(move._replace(name=key))
        return moves
