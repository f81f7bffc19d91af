"""Tells the C++ core which pieces of which tensors this rank holds."""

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
# The fields are listed in binding/trainer_side.cc.
Holding = tuple[Any, ...]
# With what adapters do to it, whether it is kept, and how it is quantised.
Held = tuple[Holding, tuple[tuple[Any, ...], ...], bool, tuple[Any, ...] | None]
# Then the positions, device, stream, conversions and config.
Described = tuple[list[Held], list[int], int, int, _native.Conversions, _native.Config]


_AGREED = (PARAMETER, ADAPTER)


class DescriptionState:
    """How a publisher reads its model, and what it remembers of it from one call to the next."""

    def __init__(self, ignore_config: object = ()) -> None:
        self.config = configs.ConfigReader(configs.checked_names(ignore_config))
        self.unsent_state = UnsentStateCheck(self.config.ignored)
        self.computes = True
        """Whether a weight that is computed goes out as it is computed, or else as its sources."""
        self.has_computed = False


class Description:
    """The core calls it once. It keeps the tensors alive, as the core has only their addresses."""

    walk: Walk
    names: Names
    state: ModuleState

    def __init__(
        self,
        model: Model,
        adapter: Choice,
        naming: Naming,
        merges: bool = True,
        lasting: DescriptionState | None = None,
    ) -> None:
        self._lasting = lasting or DescriptionState()
        self._naming = naming
        self._merges = merges
        self._adapter = adapter
        self._model = model
        self._axes: dict[Hashable, int] = {}
        self._shardings: dict[Hashable, tuple[Any, ...]] = {}  # of DTensors, which are much alike
        self._positions: list[int] = []
        self._alive: list[torch.Tensor] = []
        self._devices: set[int] = set()
        self._is_scattered = False
        self.device = -1
        self.failure: Exception | None = None

    def __call__(self) -> Described:
        try:
            config = self.read()
            walk = self.walk
            tensors = self._describe(walk)
            self.device = max(self._devices, default=-1)
            if len(self._devices) > 1:
                self.device = _home_of(tensors)
                self._is_scattered = True
                tensors = self._describe(walk)
            stream = stream_of(self.device)
            return tensors, self._positions, self.device, stream, self.names.native, config
        except Exception as error:
            self.failure = error
            raise

    def read(self) -> _native.Config:
        """Sets `walk`, `state` and `names`."""
        lasting = self._lasting
        self.walk = walk = self._new_walk()
        if not self._merges:
            walk.adapter_name()
            walk.entries = unmerged.beside_their_base(walk.entries)
        rwkv.undo_rescaling(walk)
        lasting.has_computed = True  # also if that is refused
        lasting.has_computed = computed.rewrite(walk, lasting.computes)
        self.state = ModuleState(walk.irregular, self._naming.skips)
        lasting.unsent_state.check(self.state)
        walk.entries += [(name, value, BUFFER, ()) for name, value in self.state.tensors.items()]
        self.names = self._naming.of(walk)
        if not walk.modules:
            return lasting.config.read(configs.owner_of(self._model), None)
        state = self.state.summaries(self.names.prefix)
        if not lasting.computes:
            state |= computed.quantisers_of(walk, self.names.prefix)
        return lasting.config.read(self.names.config_owners, state, not lasting.computes)

    def _new_walk(self) -> Walk:
        return Walk(self._model, self._adapter, self._naming, self._merges)

    def is_a_stage(self, stored: set[str]) -> bool:
        """Whether a version with these names has tensors that this rank knows nothing of."""
        own = {each for entry in self.walk.entries for each in self.names.stored_names(entry[0])}
        return any(
            name.removesuffix("_inv").removesuffix("_scale") not in own for name in stored - own
        )

    def _describe(self, walk: Walk) -> list[Held]:
        tensors: dict[Hashable, Any] = {}
        skipped = self.names.skipped
        for name, value, role, changes in walk.entries:
            if name in skipped:
                continue
            unpacking = None
            if isinstance(value, Quantised):
                identity, holding, unpacking = self._hold_quantised(name, value)
            else:
                identity, holding = self._hold(name, value, role)
            described: tuple[Any, ...] = ()
            for change in changes if walk.merges else ():
                # An adapter on one of two tied weights unties them.
                of_change, held = self._hold_change(name, change)
                identity, described = (identity, of_change), (*described, held)
            if identity in tensors:
                tensors[identity][0][0].append(name)
            else:
                is_kept = not walk.merges and not _goes_with_adapter(walk, name, role)
                tensors[identity] = (holding, described, is_kept, unpacking)
        return list(tensors.values())

    def _hold_quantised(
        self, name: str, weight: Quantised
    ) -> tuple[Hashable, Holding, tuple[Any, ...]]:
        per_byte = 1 if weight.table is None else 2
        codes = weight.codes
        codes = codes._replace(
            shape=weight.shape, offset=codes.offset * per_byte, chunk=codes.chunk * per_byte
        )
        identity, holding = self._hold(name, codes, PARAMETER)
        addresses = [0] * 5
        for i, tensor in enumerate((weight.table, weight.absmax, *weight.nested)):
            if tensor is not None:
                tensor = tensor.contiguous()
                addresses[i] = self._usable(tensor, view_of(tensor, name), name)[0]
        dtype = NAMES[weight.dtype]
        holding = (*holding[:2], dtype if per_byte == 2 else self._dense_dtype(), *holding[3:])
        return identity, holding, (dtype, weight.block, weight.nested_block, *addresses)

    def _dense_dtype(self) -> str:
        """An 8-bit layer does not record what it was."""
        for _, value, *_ in self.walk.entries:
            if not isinstance(value, Quantised):
                dtype = NAMES.get((value.local if isinstance(value, Shard) else value).dtype)
                if dtype in CASTABLE:
                    return dtype
        return "F32"

    def _hold_change(self, name: str, change: Change) -> tuple[Hashable, tuple[Any, ...]]:
        if isinstance(change, Tokens):
            of_rows, rows = self._hold(f"{name} (trainable tokens)", change.rows, PARAMETER)
            return (of_rows, change.indices), (rows, change.indices)
        of_a, a = self._hold(f"{name} (LoRA A)", change.a, PARAMETER)
        of_b, b = self._hold(f"{name} (LoRA B)", change.b, PARAMETER)
        of_m, m = None, None
        if change.magnitude is not None:
            of_m, m = self._hold(f"{name} (DoRA magnitude)", change.magnitude, PARAMETER)
        settings = change.transposed, change.scale, change.experts
        return (of_a, of_b, of_m, settings), (a, b, *settings, m)

    def _hold(self, name: str, value: Value, role: int) -> tuple[Hashable, Holding]:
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
            value = without_float8_wrapper(value)
            view = view_of(value, name)
            usable = self._usable(value, view, name)
            holding = ([name], view[2], view[1], role, role in _AGREED, 0, 0, 0, (), usable)
            return identity_of(value, view), holding
        local = without_float8_wrapper(local)
        view = self._usable(local, view_of(local, name), name)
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

    def _usable(self, tensor: torch.Tensor, view: View, name: str) -> View:
        """The view of the tensor, or of a copy, if the kernels cannot read it where it is."""
        self._devices.add(view[4])
        self._alive.append(tensor)
        if self._is_scattered and view[4] != self.device:
            tensor = tensor.detach().to(torch_device(self.device))
        elif view[4] < 0 or tensor.is_contiguous():
            return view
        self._alive.append(tensor.detach().contiguous())
        return view_of(self._alive[-1], name)


def _goes_with_adapter(walk: Walk, name: str, role: int) -> bool:
    return not name.endswith(unmerged.SETTINGS) if role == ADAPTER else name in walk.trained


def _home_of(tensors: list[Held]) -> int:
    """The device with most of the model. Under CPU offload, FSDP leaves buffers on the GPU."""
    elements: Counter[int] = Counter()
    card = None
    for (names, shape, *_, view), *_ in tensors:
        elements[view[4]] += math.prod(shape)
        if view[4] >= 0 and card not in (None, view[4]):
            raise Error(
                f"{names[0]} is on cuda:{view[4]}, and other tensors on cuda:{card}. "
                "Each rank must keep its part of the model on one GPU"
            )
        card = view[4] if view[4] >= 0 else card
    return elements.most_common(1)[0][0]
