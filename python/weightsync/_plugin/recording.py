"""Records what a model's loader does with tensors that have no data, and changes no weight.

Checkpoint tensors are meta tensors. An operator that would write to memory which existed before the
recording is skipped, and one that would read a parameter gives a meta tensor.
"""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from weightsync._model.tensors import DTYPES
from weightsync._native import TensorInfo
from weightsync._plugin.slicing import Box, whole_box
from weightsync._plugin.windows import Window

_aten = torch.ops.aten


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """A parameter or buffer, with the layout that the loader found it in."""

    name: str
    module: torch.nn.Module
    attribute: str
    layout: Layout

    def tensor(self) -> torch.Tensor | None:
        """The engine may have replaced or deleted it."""
        found = getattr(self.module, self.attribute, None)
        return found if isinstance(found, torch.Tensor) else None


class Copy(NamedTuple):
    box: Box  # of the checkpoint tensor. It contains `source`.
    source: Window
    target: Target
    destination: Window


class NeedsData(Exception):
    """The loader cannot continue without a tensor's values."""


class Recorder(TorchDispatchMode):
    """Checkpoint tensors are known by their positions in the manifest."""

    def __init__(self, model: torch.nn.Module, manifest: Sequence[TensorInfo]) -> None:
        super().__init__()
        self._manifest = manifest
        self.copies: dict[int, list[Copy]] = defaultdict(list)
        self.other_reads: dict[int, set[Box]] = defaultdict(set)
        """The boxes that the loader reads in any other way than by a copy into a target."""
        self.computed: set[Target] = set()
        """The targets that the loader reads, or writes in any other way than by such a copy."""
        self.uses = 0  # counts the operators that have touched a weight
        self._sources: dict[int, tuple[int, torch.UntypedStorage]] = {}
        self._temporaries: dict[int, StorageWeakRef] = {}  # which keeps the key from being reused
        self._targets: dict[int, list[tuple[Target, torch.Tensor]]] = defaultdict(list)
        self._unknown = {_key(each) for each in model.parameters()}  # values that a load changes
        for prefix, module in model.named_modules():
            for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    self._add_target(f"{prefix}.{attribute}".lstrip("."), module, attribute, tensor)

    def _add_target(self, name: str, module: Any, attribute: str, tensor: torch.Tensor) -> None:
        sharing = self._targets[_key(tensor)]
        if all(tensor is not other for _, other in sharing):
            sharing.append((Target(name, module, attribute, Layout.of(tensor)), tensor))

    def targets(self) -> list[Target]:
        return [target for sharing in self._targets.values() for target, _ in sharing]

    def source(self, index: int) -> torch.Tensor:
        """Returns the tensor to give to the loader."""
        info = self._manifest[index]
        with torch._C._DisableTorchDispatch():
            tensor = torch.empty(info.shape, dtype=DTYPES[info.dtype], device="meta")
        self._sources[_key(tensor)] = index, tensor.untyped_storage()
        return tensor

    def sources_in_use(self) -> list[int]:
        """Returns the tensors that something still refers to, and so may yet read."""
        held = self._sources.items()
        return [index for key, (index, _) in held if torch._C._storage_Use_Count(key) > 1]

    def read_whole(self, index: int) -> None:
        self.other_reads[index].add(whole_box(self._manifest[index].shape))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with torch.no_grad(), _RawAccess(self), self:
            yield

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if _is_composite(operator):  # in inference mode, these have not been taken apart yet
            with self:
                return operator.decompose(*arguments, **options)
        if operator.is_view:
            return operator(*arguments, **options)
        if operator is _aten.copy_.default and self._record_copy(*arguments[:2]):
            return arguments[0]
        if operator is _aten._to_copy.default and self._only_moves(arguments[0], options):
            return arguments[0].detach()
        tensors = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
        written = _written_by(operator, arguments, options)
        if not any(map(self.lacks_data, tensors)) and all(map(self._is_temporary, written)):
            result = operator(*arguments, **options)
            for each in tree_leaves(result):
                if torch.is_tensor(each) and _key(each) not in map(_key, tensors):
                    self._temporaries[_key(each)] = StorageWeakRef(each.untyped_storage())
            return result
        return self._run_without_data(operator, arguments, options, tensors, written)

    def _run_without_data(
        self, operator: Any, arguments: Any, options: Any, tensors: list[Any], written: list[Any]
    ) -> Any:
        if not any(each.numel() for each in written or tensors):
            tensors = []  # such as the zeroing of a vocabulary's padding, where there is none
        for each in tensors:
            self.note_use(each)
        if not all(each.is_meta for each in written):
            self._unknown.update(map(_key, written))
            returned = len(operator._schema.returns)
            if returned not in (0, len(written)):
                raise NeedsData(str(operator))
            return None if not returned else written[0] if returned == 1 else tuple(written)
        if operator is _aten._local_scalar_dense.default:
            if not arguments[0].is_floating_point():  # it may decide what else the loader reads
                raise NeedsData("a tensor's value")
            return 1.0
        arguments, options = tree_map_only(torch.Tensor, _without_data, (arguments, options))
        if "device" in options:
            options = options | {"device": torch.device("meta")}
        return operator(*arguments, **options)

    def lacks_data(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta or _key(tensor) in self._unknown

    def _is_temporary(self, tensor: torch.Tensor) -> bool:
        return _key(tensor) in self._temporaries

    def _only_moves(self, tensor: torch.Tensor, options: dict[str, Any]) -> bool:
        """Whether a `to` leaves a checkpoint tensor as it is, but for its device."""
        is_same = options.get("dtype", tensor.dtype) == tensor.dtype and tensor.is_contiguous()
        return is_same and _key(tensor) in self._sources

    def _box_of(self, view: torch.Tensor, index: int) -> Box:
        info = self._manifest[index]
        if view.dtype != DTYPES[info.dtype]:
            return whole_box(info.shape)
        return Window.of(view).box_in(info.shape)

    def _record_copy(self, destination: torch.Tensor, source: Any) -> bool:
        if not torch.is_tensor(source) or _key(source) not in self._sources:
            return False
        index, sharing = self._sources[_key(source)][0], self._targets.get(_key(destination), ())
        if len(sharing) != 1 or source.dtype != DTYPES[self._manifest[index].dtype]:
            return False
        target, tensor = sharing[0]
        if destination.dtype != tensor.dtype or tensor.is_meta:
            return False
        source = source.expand_as(destination)  # which raises where the copy would
        if source.numel():
            self.uses += 1
            self._unknown.add(_key(tensor))
            to = Window.of(destination, int(tensor.storage_offset()))
            copy = Copy(self._box_of(source, index), Window.of(source), target, to)
            self.copies[index].append(copy)
        return True

    def note_use(self, tensor: torch.Tensor) -> None:
        self.uses += 1
        if _key(tensor) in self._sources and tensor.numel():
            index = self._sources[_key(tensor)][0]
            self.other_reads[index].add(self._box_of(tensor, index))
        self.computed.update(target for target, _ in self._targets.get(_key(tensor), ()))


class _RawAccess(TorchFunctionMode):
    """Catches the two ways to reach a tensor's memory that are not operators."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is torch.Tensor.data_ptr and self._recorder.lacks_data(arguments[0]):
            self._recorder.note_use(arguments[0])
            raise NeedsData("a tensor's address")  # a Triton kernel would go on to use it
        if function == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            for each in arguments:
                self._recorder.note_use(each)
            return None
        return function(*arguments, **options or {})


def _key(tensor: torch.Tensor) -> int:
    """Equal for all views of one storage."""
    return int(tensor.untyped_storage()._cdata)


def _without_data(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


@functools.cache
def _is_composite(operator: Any) -> bool:
    return bool(operator.namespace == "aten" and operator._can_decompose())


def _written_by(operator: Any, arguments: Any, options: dict[str, Any]) -> list[torch.Tensor]:
    given = [
        arguments[i] if i < len(arguments) else options.get(each.name)
        for i, each in enumerate(operator._schema.arguments)
        if each.alias_info and each.alias_info.is_write
    ]
    return [each for each in tree_leaves(given) if torch.is_tensor(each)]
