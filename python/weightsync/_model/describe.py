"""Tells the C++ core which shards of which tensors this rank holds."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from weightsync import _native
from weightsync._errors import Error
from weightsync._model import computed, configs, fingerprints, rwkv
from weightsync._model.bitsandbytes import Quantised
from weightsync._model.frameworks import walk_of
from weightsync._model.frameworks.converted import Converted
from weightsync._model.hf_layout.names import Names, Naming
from weightsync._model.module_state import ModuleState, UnsentStateCheck
from weightsync._model.peft import unmerged
from weightsync._model.peft.adapters import Change, Choice, Tokens, Value
from weightsync._model.sharding import dtensor, stated
from weightsync._model.tensors import (
    ADAPTER,
    BUFFER,
    CASTABLE,
    NAMES,
    PARAMETER,
    PLAIN,
    Shard,
    identity_of,
    is_constant,
    stream_of,
    torch_device,
    view_of,
    without_float8_wrapper,
)
from weightsync._model.walk import Walk
from weightsync._native import ModelTensor, Role, Sharding, TensorView

Model = (
    torch.nn.Module
    | Mapping[str, torch.Tensor]
    | Sequence[stated.Shard]
    | Callable[[], Iterable[tuple[str, torch.Tensor] | stated.Shard]]
    | Converted
    | Sequence[torch.nn.Module]  # the chunks of a Megatron model
)

_EQUAL_ACROSS_RANKS = (PARAMETER, ADAPTER)  # the roles whose replicas must be equal on all ranks


class _LastWalk(NamedTuple):
    """What is needed to check that the last description still holds."""

    fingerprint: _native.Fingerprint
    irregular: fingerprints.WeakModules
    has_modules: bool
    names: Names
    config: _native.Config
    device: int
    constants: list[torch.Tensor]  # the core has only their addresses


class DescriptionState:
    """How a publisher reads its model, and what it remembers of it from one call to the next."""

    def __init__(self, ignore_config: object = ()) -> None:
        self.config = configs.ConfigReader(configs.checked_names(ignore_config))
        self.unsent_state = UnsentStateCheck(self.config.ignored)
        self.computes = True
        """Whether computed weights are sent, rather than their sources. See computed.py."""
        self.has_computed = False
        self.last_walk: _LastWalk | None = None


class Description:
    """The model as one publisher call sees it.

    The core first tries `refresh`. If that fails on any rank, it calls this object, which then
    keeps the tensors alive, as the core has only their addresses. `new_walk` lists the tensors.
    """

    names: Names
    state: ModuleState

    def __init__(
        self,
        model: Model,
        adapter: Choice,
        naming: Naming,
        merges: bool = True,
        persistent: DescriptionState | None = None,
        new_walk: Callable[[Model, Choice, Naming, bool], Walk] = walk_of,
    ) -> None:
        self._new_walk = new_walk
        self._persistent = persistent or DescriptionState()
        self._takes_fingerprints = persistent is not None
        self._naming = naming
        self.merges = merges
        self._adapter = adapter
        self._model = model
        self._axes: dict[Hashable, int] = {}
        self._shardings: dict[Hashable, Sharding] = {}  # a cache: many DTensors share one
        self._positions: list[int] = []
        self._alive: list[torch.Tensor] = []
        self._devices: set[int] = set()
        self._spans_devices = False
        self.device = -1
        self.failure: Exception | None = None

    @functools.cached_property
    def walk(self) -> Walk:
        """After a `refresh`, the model is walked only if something asks for this."""
        self.read()
        return self.walk

    @property
    def has_fingerprint(self) -> bool:
        return self._persistent.last_walk is not None

    def refresh(self) -> _native.AddressUpdate | None:
        """Returns where the tensors have moved, or None if anything else has changed."""
        last, self._persistent.last_walk = self._persistent.last_walk, None
        refresh = last and last.fingerprint.follow(self._model, stream_of(last.device))
        if not last or not refresh or (irregular := last.irregular.get()) is None:
            return None
        try:
            self._read_state(irregular)
            self.names = last.names
            if self.state.tensors or self._read_config(last.has_modules, {}) is not last.config:
                return None
        except Exception as error:
            self.failure = error
            raise
        self._persistent.last_walk = last
        return refresh

    def _remember(self, config: _native.Config) -> None:
        walk = self.walk
        if (
            not self._takes_fingerprints
            or self.state.tensors
            or not fingerprints.is_repeatable(walk)
        ):
            return
        options = fingerprints.FingerprintOptions(
            is_engine=False, reads_requires_grad=not self.merges, follows_active_adapter=True
        )
        fingerprint = fingerprints.fingerprint_of(self._model, options)
        # A tensor outside the model's memory is a copy, which each version has to make again.
        read = [each for each in self._alive if not is_constant(each)]
        if fingerprint.has_views(read, [view_of(each, "") for each in read]):
            self._persistent.last_walk = _LastWalk(
                fingerprint,
                fingerprints.WeakModules(walk.irregular),
                bool(walk.modules),
                self.names,
                config,
                self.device,
                list(filter(is_constant, self._alive)),
            )

    def __call__(self) -> _native.Model:
        try:
            self._persistent.last_walk = None
            config = self.read()
            walk = self.walk
            model = self._describe(walk)
            self.device = max(self._devices, default=-1)
            if len(self._devices) > 1:
                self.device = _main_device_of(model)
                self._spans_devices = True
                model = self._describe(walk)
            model.place(self._positions, self.device, stream_of(self.device))
            model.conversions, model.config = self.names.native, config
            self._remember(config)
            return model
        except Exception as error:
            self.failure = error
            raise

    def read(self) -> _native.Config:
        """Sets `walk`, `state` and `names`."""
        persistent = self._persistent
        self.walk = walk = self._new_walk(self._model, self._adapter, self._naming, self.merges)
        if not self.merges:
            walk.adapter_name()
            walk.entries = unmerged.with_quantised_as_stored(walk.entries)
        rwkv.undo_rescaling(walk)
        persistent.has_computed = True  # stays True if `rewrite` raises
        persistent.has_computed = computed.rewrite(walk, persistent.computes)
        self._read_state(walk.irregular)
        walk.entries += [(name, value, BUFFER, ()) for name, value in self.state.tensors.items()]
        self.names = self._naming.of(walk)
        quantisers = {} if persistent.computes else computed.quantisers_of(walk, self.names.prefix)
        return self._read_config(bool(walk.modules), quantisers)

    def _read_state(self, irregular: Mapping[str, torch.nn.Module]) -> None:
        self.state = ModuleState(irregular, self._naming.skips)
        self._persistent.unsent_state.check(self.state)

    def _read_config(self, has_modules: bool, quantisers: dict[str, str]) -> _native.Config:
        reader = self._persistent.config
        if not has_modules:
            return reader.read(configs.owner_of(self._model), None)
        if self.names.is_converted:
            return reader.read(self.names.config_owners, None)
        state = self.state.summaries(self.names.prefix) | quantisers
        return reader.read(self.names.config_owners, state, not self._persistent.computes)

    def is_a_stage(self, stored: set[str]) -> bool:
        """Whether `stored` names tensors that this rank lacks, as a pipeline stage would."""
        own = {each for entry in self.walk.entries for each in self.names.stored_names(entry[0])}
        return any(
            name.removesuffix("_inv").removesuffix("_scale") not in own for name in stored - own
        )

    def _describe(self, walk: Walk) -> _native.Model:
        model = _native.Model(len(walk.entries))
        indices: dict[Hashable, int] = {}
        skipped = self.names.skipped
        for name, value, role, changes in walk.entries:
            if name in skipped:
                continue
            if isinstance(value, Quantised):
                identity, tensor = self._describe_quantised(name, value)
            else:
                identity, tensor = self._describe_tensor(name, value, role)
            if walk.merges:
                for change in changes:
                    # An adapter on one of two tied weights unties them.
                    identity = identity, self._add_change(tensor, name, change)
            elif not _goes_with_adapter(walk, name, role):
                tensor.info.is_kept = True
            if identity in indices:
                model.tensor(indices[identity]).info.names += [name]
            else:
                indices[identity] = len(indices)
                model.add(tensor)
        return model

    def _describe_quantised(self, name: str, weight: Quantised) -> tuple[Hashable, ModelTensor]:
        per_byte = 1 if weight.table is None else 2
        codes = weight.codes
        codes = codes._replace(
            shape=weight.shape, offset=codes.offset * per_byte, chunk=codes.chunk * per_byte
        )
        identity, described = self._describe_tensor(name, codes, PARAMETER)
        addresses = [0] * 5
        for i, tensor in enumerate((weight.table, weight.absmax, *weight.nested)):
            if tensor is not None:
                tensor = tensor.contiguous()
                addresses[i] = self._readable_view(tensor, view_of(tensor, name), name).address
        dtype = NAMES[weight.dtype]
        described.info.dtype = dtype if per_byte == 2 else self._dense_dtype()
        described.quantised = _native.Unpacking(
            dtype, weight.block, weight.nested_block, *addresses
        )
        return identity, described

    def _dense_dtype(self) -> str:
        """Guesses an 8-bit weight's original dtype, which its layer does not record."""
        for _, value, *_ in self.walk.entries:
            if not isinstance(value, Quantised):
                dtype = NAMES.get((value.local if isinstance(value, Shard) else value).dtype)
                if dtype in CASTABLE:
                    return dtype
        return "F32"

    def _add_change(self, tensor: ModelTensor, name: str, change: Change) -> Hashable:
        """Adds a PEFT change to `tensor`, and returns a key that equal changes share."""
        if isinstance(change, Tokens):
            of_rows, rows = self._describe_tensor(
                f"{name} (trainable tokens)", change.rows, PARAMETER
            )
            tensor.add(_native.Tokens(rows, change.indices))
            return of_rows, change.indices
        of_a, a = self._describe_tensor(f"{name} (LoRA A)", change.a, PARAMETER)
        of_b, b = self._describe_tensor(f"{name} (LoRA B)", change.b, PARAMETER)
        of_m, m = None, None
        if change.magnitude is not None:
            of_m, m = self._describe_tensor(f"{name} (DoRA magnitude)", change.magnitude, PARAMETER)
        settings = change.transposed, change.scale, change.experts
        tensor.add(_native.Adapter(a, b, *settings, m))
        return of_a, of_b, of_m, settings

    def _describe_tensor(self, name: str, value: Value, role: Role) -> tuple[Hashable, ModelTensor]:
        """Returns a key that tied tensors share, and the tensor's description for the core."""
        if isinstance(value, Shard):
            local, shape, identity = value.local, value.shape, value.identity
            sharding = self._sharding(value, name)
        elif isinstance(value, DTensor):
            spec = value._spec
            local, shape, identity = value._local_tensor, spec.shape, id(value)
            key = id(spec.mesh), spec.placements, shape
            sharding = self._shardings.get(key) or self._shardings.setdefault(
                key, self._sharding(dtensor.shard_of(value, name), name)
            )
        else:
            if type(value) not in PLAIN:  # a call for every tensor shows in the trainer's stall
                value = without_float8_wrapper(value)
            view, is_equal = view_of(value, name), role in _EQUAL_ACROSS_RANKS
            readable = self._readable_view(value, view, name)
            return identity_of(value, view), ModelTensor(name, role, is_equal, readable)
        if type(local) not in PLAIN:
            local = without_float8_wrapper(local)
        view = self._readable_view(local, view_of(local, name), name)
        return identity, ModelTensor(name, role, role != BUFFER, view, shape, sharding)

    def _sharding(self, shard: Shard, name: str) -> Sharding:
        if isinstance(shard.start, int):
            return Sharding.of_range(shard.start, shard.local.numel())
        if shard.start is not None:
            return Sharding.of_box(name, shard.shape, shard.start, shard.local.shape)
        axis = self._axis(shard.axis, shard.position) if shard.chunk else 0
        splits = [
            _native.Split(self._axis(s.axis, s.position), s.dim, s.packs, s.parts)
            for s in shard.splits
        ]
        return Sharding(axis, shard.offset, shard.chunk, splits)

    def _axis(self, over: Hashable, position: int) -> int:
        axis = self._axes.setdefault(over, len(self._axes))
        if axis == len(self._positions):
            self._positions.append(position)
        return axis

    def _readable_view(self, tensor: torch.Tensor, view: TensorView, name: str) -> TensorView:
        """Returns a view of the tensor, or of a copy if the kernels cannot read it in place."""
        self._devices.add(device := view.device)
        self._alive.append(tensor)
        if self._spans_devices and device != self.device:
            tensor = tensor.detach().to(torch_device(self.device))
        elif device < 0 or tensor.is_contiguous():
            return view
        self._alive.append(tensor.detach().contiguous())
        return view_of(self._alive[-1], name)


def _goes_with_adapter(walk: Walk, name: str, role: Role) -> bool:
    return not name.endswith(unmerged.SETTINGS) if role == ADAPTER else name in walk.trained


def _main_device_of(model: _native.Model) -> int:
    """Returns the device with most of the model. CPU offload leaves FSDP's buffers on the GPU."""
    elements: Counter[int] = Counter()
    gpu = None
    for tensor in model.tensors:
        device = tensor.view.device
        elements[device] += math.prod(tensor.info.shape)
        if device >= 0 and gpu not in (None, device):
            raise Error(
                f"{tensor.info.name} is on cuda:{device}, and other tensors on cuda:{gpu}. "
                "Each rank must keep its part of the model on one GPU"
            )
        gpu = device if device >= 0 else gpu
    return elements.most_common(1)[0][0]
