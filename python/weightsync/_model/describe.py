"""Tells the C++ core which shards of which tensors this rank holds."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from weightsync import _native
from weightsync._errors import Error
from weightsync._model import computed, configs, rwkv
from weightsync._model.bitsandbytes import Quantised
from weightsync._model.hf_layout.names import Names, Naming
from weightsync._model.module_state import ModuleState, UnsentStateCheck
from weightsync._model.peft import unmerged
from weightsync._model.peft.adapters import Change, Choice, Tokens, Value
from weightsync._model.sharding import dtensor
from weightsync._model.tensors import (
    ADAPTER,
    BUFFER,
    CASTABLE,
    NAMES,
    PARAMETER,
    PLAIN,
    Shard,
    View,
    identity_of,
    stream_of,
    torch_device,
    view_of,
    without_float8_wrapper,
)
from weightsync._model.walk import Walk

Model = (
    torch.nn.Module | Mapping[str, torch.Tensor] | Callable[[], Iterable[tuple[str, torch.Tensor]]]
)
# This rank's shard of one tensor. python/binding/trainer_side.cc lists the fields.
LocalTensor = tuple[Any, ...]
# A tensor's shard, its adapters' changes, whether the engine keeps its own values (the base of an
# unmerged adapter), and how it is quantised.
ModelTensor = tuple[LocalTensor, tuple[tuple[Any, ...], ...], bool, tuple[Any, ...] | None]
# The tensors, this rank's position on each axis, the device, stream, conversions and config.
Described = tuple[list[ModelTensor], list[int], int, int, _native.Conversions, _native.Config]


_EQUAL_ACROSS_RANKS = (PARAMETER, ADAPTER)  # the roles whose replicas must be equal on all ranks


class DescriptionState:
    """How a publisher reads its model, and what it remembers of it from one call to the next."""

    def __init__(self, ignore_config: object = ()) -> None:
        self.config = configs.ConfigReader(configs.checked_names(ignore_config))
        self.unsent_state = UnsentStateCheck(self.config.ignored)
        self.computes = True
        """Whether computed weights are sent, rather than their sources. See computed.py."""
        self.has_computed = False


class Description:
    """The model as one publisher call sees it. The core calls this object once.

    It keeps the tensors alive, as the core has only their addresses.
    """

    walk: Walk
    names: Names
    state: ModuleState

    def __init__(
        self,
        model: Model,
        adapter: Choice,
        naming: Naming,
        merges: bool = True,
        persistent: DescriptionState | None = None,
    ) -> None:
        self._persistent = persistent or DescriptionState()
        self._naming = naming
        self._merges = merges
        self._adapter = adapter
        self._model = model
        self._axes: dict[Hashable, int] = {}
        self._shardings: dict[Hashable, tuple[Any, ...]] = {}  # a cache: many DTensors share one
        self._positions: list[int] = []
        self._alive: list[torch.Tensor] = []
        self._devices: set[int] = set()
        self._spans_devices = False
        self.device = -1
        self.failure: Exception | None = None

    def __call__(self) -> Described:
        try:
            config = self.read()
            walk = self.walk
            tensors = self._describe(walk)
            self.device = max(self._devices, default=-1)
            if len(self._devices) > 1:
                self.device = _main_device_of(tensors)
                self._spans_devices = True
                tensors = self._describe(walk)
            stream = stream_of(self.device)
            return tensors, self._positions, self.device, stream, self.names.native, config
        except Exception as error:
            self.failure = error
            raise

    def read(self) -> _native.Config:
        """Sets `walk`, `state` and `names`."""
        persistent = self._persistent
        self.walk = walk = self._new_walk()
        if not self._merges:
            walk.adapter_name()
            walk.entries = unmerged.with_quantised_as_stored(walk.entries)
        rwkv.undo_rescaling(walk)
        persistent.has_computed = True  # stays True if `rewrite` raises
        persistent.has_computed = computed.rewrite(walk, persistent.computes)
        self.state = ModuleState(walk.irregular, self._naming.skips)
        persistent.unsent_state.check(self.state)
        walk.entries += [(name, value, BUFFER, ()) for name, value in self.state.tensors.items()]
        self.names = self._naming.of(walk)
        if not walk.modules:
            return persistent.config.read(configs.owner_of(self._model), None)
        state = self.state.summaries(self.names.prefix)
        if not persistent.computes:
            state |= computed.quantisers_of(walk, self.names.prefix)
        return persistent.config.read(self.names.config_owners, state, not persistent.computes)

    def _new_walk(self) -> Walk:
        return Walk(self._model, self._adapter, self._naming, self._merges)

    def is_a_stage(self, stored: set[str]) -> bool:
        """Whether `stored` names tensors that this rank lacks, as a pipeline stage would."""
        own = {each for entry in self.walk.entries for each in self.names.stored_names(entry[0])}
        return any(
            name.removesuffix("_inv").removesuffix("_scale") not in own for name in stored - own
        )

    def _describe(self, walk: Walk) -> list[ModelTensor]:
        tensors: dict[Hashable, Any] = {}
        skipped = self.names.skipped
        for name, value, role, changes in walk.entries:
            if name in skipped:
                continue
            unpacking = None
            if isinstance(value, Quantised):
                identity, local_tensor, unpacking = self._describe_quantised(name, value)
            else:
                identity, local_tensor = self._describe_tensor(name, value, role)
            described: tuple[Any, ...] = ()
            for change in changes if walk.merges else ():
                # An adapter on one of two tied weights unties them.
                of_change, held = self._describe_change(name, change)
                identity, described = (identity, of_change), (*described, held)
            if identity in tensors:
                tensors[identity][0][0].append(name)
            else:
                is_kept = not walk.merges and not _goes_with_adapter(walk, name, role)
                tensors[identity] = (local_tensor, described, is_kept, unpacking)
        return list(tensors.values())

    def _describe_quantised(
        self, name: str, weight: Quantised
    ) -> tuple[Hashable, LocalTensor, tuple[Any, ...]]:
        per_byte = 1 if weight.table is None else 2
        codes = weight.codes
        codes = codes._replace(
            shape=weight.shape, offset=codes.offset * per_byte, chunk=codes.chunk * per_byte
        )
        identity, local_tensor = self._describe_tensor(name, codes, PARAMETER)
        addresses = [0] * 5
        for i, tensor in enumerate((weight.table, weight.absmax, *weight.nested)):
            if tensor is not None:
                tensor = tensor.contiguous()
                addresses[i] = self._readable_view(tensor, view_of(tensor, name), name)[0]
        dtype = NAMES[weight.dtype]
        local_tensor = (
            *local_tensor[:2],
            dtype if per_byte == 2 else self._dense_dtype(),
            *local_tensor[3:],
        )
        return identity, local_tensor, (dtype, weight.block, weight.nested_block, *addresses)

    def _dense_dtype(self) -> str:
        """Guesses an 8-bit weight's original dtype, which its layer does not record."""
        for _, value, *_ in self.walk.entries:
            if not isinstance(value, Quantised):
                dtype = NAMES.get((value.local if isinstance(value, Shard) else value).dtype)
                if dtype in CASTABLE:
                    return dtype
        return "F32"

    def _describe_change(self, name: str, change: Change) -> tuple[Hashable, tuple[Any, ...]]:
        if isinstance(change, Tokens):
            of_rows, rows = self._describe_tensor(
                f"{name} (trainable tokens)", change.rows, PARAMETER
            )
            return (of_rows, change.indices), (rows, change.indices)
        of_a, a = self._describe_tensor(f"{name} (LoRA A)", change.a, PARAMETER)
        of_b, b = self._describe_tensor(f"{name} (LoRA B)", change.b, PARAMETER)
        of_m, m = None, None
        if change.magnitude is not None:
            of_m, m = self._describe_tensor(f"{name} (DoRA magnitude)", change.magnitude, PARAMETER)
        settings = change.transposed, change.scale, change.experts
        return (of_a, of_b, of_m, settings), (a, b, *settings, m)

    def _describe_tensor(self, name: str, value: Value, role: int) -> tuple[Hashable, LocalTensor]:
        """Returns a key that tied tensors share, and the tensor's description for the core."""
        if isinstance(value, Shard):
            local, shape, identity = value[:3]
            sharding = self._sharding(value)
        elif isinstance(value, DTensor):
            spec = value._spec
            local, shape, identity = value._local_tensor, spec.shape, id(value)
            key = id(spec.mesh), spec.placements, shape
            if (sharding := self._shardings.get(key, ())) == ():
                sharding = self._shardings[key] = self._sharding(dtensor.shard_of(value, name))
        else:
            if type(value) not in PLAIN:  # a call for every tensor shows in the trainer's stall
                value = without_float8_wrapper(value)
            view, is_equal = view_of(value, name), role in _EQUAL_ACROSS_RANKS
            readable = self._readable_view(value, view, name)
            described = [name], view[2], view[1], role, is_equal, 0, 0, 0, (), readable
            return identity_of(value, view), described
        if type(local) not in PLAIN:
            local = without_float8_wrapper(local)
        view = self._readable_view(local, view_of(local, name), name)
        return identity, ([name], shape, view[1], role, role != BUFFER, *sharding, view)

    def _sharding(self, shard: Shard) -> tuple[Any, ...]:
        axis = self._axis(shard.axis, shard.position) if shard.chunk else 0
        splits = tuple((self._axis(*s[:2]), *s[2:]) for s in shard.splits)
        return axis, shard.offset, shard.chunk, splits

    def _axis(self, over: Hashable, position: int) -> int:
        axis = self._axes.setdefault(over, len(self._axes))
        if axis == len(self._positions):
            self._positions.append(position)
        return axis

    def _readable_view(self, tensor: torch.Tensor, view: View, name: str) -> View:
        """Returns a view of the tensor, or of a copy if the kernels cannot read it in place."""
        self._devices.add(view[4])
        self._alive.append(tensor)
        if self._spans_devices and view[4] != self.device:
            tensor = tensor.detach().to(torch_device(self.device))
        elif view[4] < 0 or tensor.is_contiguous():
            return view
        self._alive.append(tensor.detach().contiguous())
        return view_of(self._alive[-1], name)


def _goes_with_adapter(walk: Walk, name: str, role: int) -> bool:
    return not name.endswith(unmerged.SETTINGS) if role == ADAPTER else name in walk.trained


def _main_device_of(tensors: list[ModelTensor]) -> int:
    """Returns the device with most of the model. CPU offload leaves FSDP's buffers on the GPU."""
    elements: Counter[int] = Counter()
    gpu = None
    for (names, shape, *_, view), *_ in tensors:
        elements[view[4]] += math.prod(shape)
        if view[4] >= 0 and gpu not in (None, view[4]):
            raise Error(
                f"{names[0]} is on cuda:{view[4]}, and other tensors on cuda:{gpu}. "
                "Each rank must keep its part of the model on one GPU"
            )
        gpu = view[4] if view[4] >= 0 else gpu
    return elements.most_common(1)[0][0]
