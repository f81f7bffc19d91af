"""Presents an engine's tensors to the core as slots, which versions are written to."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from weightsync._engine import after_swap, flips, outside_views
from weightsync._engine.engine_model import EngineModel
from weightsync._engine.flips import PreparedFlip, SlotBinding
from weightsync._engine.parameter_index import ParameterIndex
from weightsync._engine.slices import Slot, slots_of
from weightsync._engine.slot_views import SlotView, places_of
from weightsync._errors import Error
from weightsync._model import computed, module_state
from weightsync._model.bitsandbytes import Quantised
from weightsync._model.configs import ConfigReader
from weightsync._model.hf_layout.load_rules import load_rules_of
from weightsync._model.hf_layout.names import Names, Naming
from weightsync._model.module_kinds import ModuleKind, classify, is_fsdp2
from weightsync._model.peft import unmerged
from weightsync._model.peft.adapters import Change, are_zero
from weightsync._model.tensors import (
    ADAPTER,
    BUFFER,
    DTYPES,
    UNKNOWN,
    Shard,
    identity_of,
    view_of,
)
from weightsync._model.walk import Entry, Walk
from weightsync._native import Pages, Region, Role, TensorInfo, TensorView, detach_from_files

Model = torch.nn.Module | Mapping[str, torch.Tensor] | Sequence[Slot]


# Modules of these kinds cannot change which tensors are served.
_STATIC_KINDS = (ModuleKind.PLAIN, ModuleKind.WRAPPER)


class _FoundSlot(NamedTuple):
    """One slot: the full tensor that it is of, where its slice starts, and its memory."""

    names: list[str]
    shape: Sequence[int]
    role: Role
    offsets: Sequence[int] | None
    view: TensorView


class Slots(EngineModel):
    """The Python side of the core's EngineHooks, for a module, a dict of tensors or a Slot list.

    The core calls the methods from its own threads, one at a time. The manifest and the slices are
    fixed at construction, but the tensors may move, so the core calls `locate` before it writes. A
    swap then takes one of two paths:
    - Copy: the core writes to the located views, and calls `after_write`.
    - Flip: the core calls `prepare` before the pause, and `flip` in it.
    """

    def __init__(self, model: Model, swap: str | None, naming: Naming) -> None:
        self._is_slot_list = isinstance(model, list | tuple)
        self._model: Any = list(model) if isinstance(model, list | tuple) else model
        if not isinstance(self._model, torch.nn.Module | Mapping) and not (
            self._is_slot_list and all(isinstance(slot, Slot) for slot in self._model)
        ):
            raise Error(
                "the model must be a module or a dict of tensors, or a list that holds only "
                f"Slots, or a load_weights function, not {type(model)}"
            )
        self._naming = naming
        self._names: Names | None = None
        self._places: dict[Hashable, list[SlotView]] = {}
        self._bindings: list[SlotBinding] = []
        self._modules: dict[str, Any] = {}
        self._listeners: list[Any] = []
        self._dtensors: list[torch.Tensor] = []
        self._extra_state: dict[str, torch.Tensor] = {}  # the slots of modules' extra state
        self._state: dict[str, str] = {}
        self._settings: dict[Hashable, torch.Tensor] = {}  # inactive adapters' scales and indices
        self._must_flip = swap == "flip"
        self.can_flip = not self._is_slot_list
        # Adapters get no slots with swap="flip", as a flip would move the base weights too.
        active, inactive = _adapters_in(model, naming) if swap != "flip" else ([], [])
        self.may_have_adapter = len(active) == 1
        # With several adapters, the engine may switch between them for each request, so each is
        # tracked by its name.
        self._adapter = active[0] if self.may_have_adapter and inactive else None
        self._inactive = {
            name: naming.with_same_rules() for name in inactive if self.may_have_adapter
        }
        if self.may_have_adapter:
            unmerged.cast_4bit_biases(self._model)
        self._index = self._new_index()
        self._slots = slots = self._find_slots()
        self.manifest = [TensorInfo(s.names, s.shape, s.view.dtype, s.role) for s in slots]
        self.conversions = self._names.native if self._names else None
        owners: dict[str, Any] = self._names.config_owners if self._names else {}
        self.config = ConfigReader().read(owners, self._state if self._modules else None)
        self.regions = [Region(s.offsets or [0] * len(s.view.shape), s.view.shape) for s in slots]
        if isinstance(model, torch.nn.Module) and not self.can_flip:
            _refuse_fsdp2(model)
        if not all(binding.covers_tensor() for binding in self._bindings):
            self.can_flip = False
        can_flip = (
            isinstance(model, torch.nn.Module)
            and self.can_flip
            and not self.may_have_adapter
            and all(slot.view.device < 0 for slot in slots)
            and all(binding.is_packed() for binding in self._bindings)
        )
        self.swap = str(swap) if swap is not None else "flip" if can_flip else "copy"
        self.load_rules = load_rules_of(self._names and self._names.model)
        self._is_simple = self._has_only_plain_tensors()
        self._can_skip_walk = self._is_simple and self._index_matches_walk()
        self._spans: tuple[list[bytes], list[tuple[int, int]]] = [], []
        self._served = PreparedFlip([], [])
        self._outgoing: outside_views.Storages | None = None
        outside_views.register(self, model)

    def _new_index(self) -> ParameterIndex:
        """Call this before a walk, so that a change during the walk is detected afterwards."""
        return ParameterIndex({} if self._is_slot_list else self._model)

    def _index_matches_walk(self) -> bool:
        """False if the walk saw a tensor that was in the model only temporarily."""
        return self._index.contains_all(t for binding in self._bindings for t in binding.tensors)

    def _has_only_plain_tensors(self) -> bool:
        """Whether an unchanged ParameterIndex proves that the slots are unchanged.

        Otherwise an adapter could be enabled, or a tensor resharded, with no change to the index.
        """
        modules = self._model.modules() if isinstance(self._model, torch.nn.Module) else ()
        return (
            self.can_flip
            and not any(binding.places for binding in self._bindings)
            and all(classify(cls)[0] in _STATIC_KINDS for cls in set(map(type, modules)))
        )

    def require_idle_adapter(self) -> None:
        for name, _, _, changes in Walk(self._model, None, self._naming).entries:
            _require_idle(name, changes)

    def _walk(self) -> Walk:
        walk = Walk(self._model, self._adapter, self._naming, not self.may_have_adapter)
        if self.may_have_adapter:
            walk.entries = unmerged.with_quantised_as_stored(walk.entries)
        computed.rewrite(walk, computes=False)
        state = None
        if self._names is None:
            state = module_state.ModuleState(walk.irregular, self._naming.skips)
            self._extra_state = {name: each.clone() for name, each in state.tensors.items()}
        walk.entries += [(name, each, BUFFER, ()) for name, each in self._extra_state.items()]
        if state is not None:
            prefix = self._naming.of(walk).prefix
            self._state = state.summaries(prefix) | computed.quantisers_of(walk, prefix)
        self._modules, self._listeners = walk.modules, after_swap.listeners_among(walk.modules)
        return walk

    def _of_inactive_adapters(self, active: Walk) -> Iterator[Entry]:
        """Yields inactive adapters' tensors, named as sync/model/name_match.cc expects."""
        listed = {entry[0]: entry[1] for entry in active.entries} if self._inactive else {}
        for adapter, naming in self._inactive.items():
            with contextlib.suppress(Error):  # a trainer that sends this adapter is refused later
                walk = Walk(self._model, adapter, self._naming, merges=False)
                own = naming.of(walk)
                for name, value, role, _ in walk.entries:
                    is_own = role == ADAPTER or listed.get(name) is not value
                    if is_own and isinstance(value, torch.Tensor) and name not in own.skipped:
                        if name.endswith(unmerged.SETTINGS):
                            value = self._settings.setdefault((adapter, name), value.clone())
                        stored = own.renamed.get(name, name)
                        yield f"{stored} (adapter {adapter})", value, ADAPTER, ()

    def _entries(self) -> Iterator[tuple[str, torch.Tensor, Role, Slot | None]]:
        if self._is_slot_list:
            for slot in self._model:
                if not self._naming.skips(slot.name):
                    yield self._naming.renamed(slot.name), slot.tensor, UNKNOWN, slot
            return
        walk = self._walk()
        names = self._naming.of(walk)
        if self._names is not names:
            self._names, self._places = names, {}
        self._dtensors = [entry[1] for entry in walk.entries if isinstance(entry[1], DTensor)]
        for name, value, role, changes in [*walk.entries, *self._of_inactive_adapters(walk)]:
            if name in names.skipped:
                continue
            if isinstance(value, Quantised):
                raise Error(f"{name} is quantised by bitsandbytes in the engine. Serve it dense")
            if isinstance(value, Shard):
                if value.chunk or value.splits or value.axis is not None:
                    raise _sharded_by_fsdp(name)
                value, self.can_flip = value.local, False
            if changes and not self.may_have_adapter:
                _require_idle(name, changes)
            if isinstance(value, DTensor):
                self.can_flip = False
                yield from ((name, slot.tensor, role, slot) for slot in slots_of(value, name))
            else:
                yield name, value, role, None

    def _places_in(self, name: str, tensor: torch.Tensor, slot: Slot | None) -> list[SlotView]:
        assert self._names is not None
        offsets = (slot and slot.offsets) or (0,) * tensor.ndim
        key = name, offsets, tensor.shape, tensor.stride()
        if key not in self._places:
            self._places[key] = list(places_of(self._names.moves[name], *key[1:]))
        return self._places[key]

    def _find_slots(self) -> list[_FoundSlot]:
        """Walks the model, and returns its slots.

        Tied tensors share one slot. A tensor that checkpoints store in another layout gets a slot
        for each of its parts.
        """
        found: list[_FoundSlot] = []
        bindings: dict[Hashable, SlotBinding] = {}
        for name, tensor, role, slot in self._entries():
            view, names = view_of(tensor, name), self._names
            identity = identity_of(tensor, view)
            if names and name in names.moves:
                places, size = self._places_in(name, tensor, slot), tensor.element_size()
                slots = list(range(len(found), len(found) + len(places)))
                bindings[name, identity] = SlotBinding([tensor], slots, places)
                address, dtype, device = view.address, view.dtype, view.device
                for stored, whole, at, skipped, extents, strides in places:
                    within = TensorView(address + skipped * size, dtype, extents, strides, device)
                    found.append(_FoundSlot([stored], whole, role, at, within))
                continue
            shape, offsets = (slot.shape or (), slot.offsets) if slot else (tensor.shape, None)
            key = (identity, shape, offsets) if slot else identity
            if (binding := bindings.get(key)) is None:
                binding = bindings[key] = SlotBinding([], [len(found)], ())
                found.append(_FoundSlot([], shape, role, offsets, view))
            binding.tensors.append(tensor)
            found[binding.slots[0]].names.append(names.renamed.get(name, name) if names else name)
        self._bindings = list(bindings.values())
        # `_views_without_walk` reads these, and may run in the pause.
        self._first_tensors = [binding.tensors[0] for binding in self._bindings]
        self._first_names = [slot.names[0] for slot in found]
        tied = (binding for binding in self._bindings if len(binding.tensors) > 1)
        self._tied = [(self._first_names[each.slots[0]], each.tensors) for each in tied]
        return found

    def locate(self) -> list[TensorView]:
        """Returns where the slots are now, as the engine may have replaced or moved its tensors.

        It walks the model again only if the ParameterIndex cannot rule out a change. The binding
        empties the views that it is given.
        """
        is_as_before = self._index.is_unchanged()
        views = self._views_without_walk() if is_as_before and self._can_skip_walk else None
        if views is None:
            self._can_skip_walk = False  # stays False if the walk raises
            index = self._index if is_as_before else self._new_index()
            views, self._index = self._views_by_walk(), index
            if not is_as_before:
                self._is_simple = self._has_only_plain_tensors()
            self._can_skip_walk = self._is_simple and self._index_matches_walk()
        if self.swap != "flip":
            self._make_writable(views)
        elif self.can_flip:
            self._outgoing = outside_views.Storages(self._tensors(), self._served.all_tensors())
        return views

    def _tensors(self) -> list[torch.Tensor]:
        return [tensor for binding in self._bindings for tensor in binding.tensors]

    def _views_without_walk(self) -> list[TensorView] | None:
        """Returns the known tensors' views without a walk, or None if their tying has changed."""
        views = list(map(view_of, self._first_tensors, self._first_names))
        for name, tensors in self._tied:
            if len({view_of(each, name).key() for each in tensors}) > 1:
                return None
        return views if len({view.address for view in views}) == len(views) else None

    def _views_by_walk(self) -> list[TensorView]:
        slots = self._find_slots()
        if [slot.names for slot in slots] != [slot.names for slot in self._slots]:
            raise Error(
                "the engine's model has gained, lost or untied tensors; create its Receiver again"
            )
        if [slot.offsets for slot in slots] != [slot.offsets for slot in self._slots]:
            raise Error("the engine's model has been sharded anew; create its Receiver again")
        return [slot.view for slot in slots]

    def hold(self) -> object:
        """Returns an object that keeps the tensors' present memory alive."""
        return [tensor.untyped_storage() for tensor in self._first_tensors]

    def _make_writable(self, views: list[TensorView]) -> None:
        """Detaches any tensor that lies in a memory-mapped file from that file."""
        if (keys := [view.key() for view in views]) != self._spans[0]:
            self._spans = keys, self._spans_on_host(views)
        detach_from_files(self._spans[1])

    def _spans_on_host(self, views: list[TensorView]) -> list[tuple[int, int]]:
        spans = []
        for slot, view in zip(self._slots, views, strict=True):
            shape, strides = view.shape, view.strides
            if 0 in shape:
                continue
            reaches = [(extent - 1) * step for extent, step in zip(shape, strides, strict=True)]
            if any(reach == 0 and extent > 1 for extent, reach in zip(shape, reaches, strict=True)):
                raise Error(
                    f"{slot.names[0]} is an expanded view, which cannot be written; clone it"
                )
            if view.device < 0:
                spans.append((view.address, (sum(reaches) + 1) * DTYPES[view.dtype].itemsize))
        return spans

    def prepare(self, pages: Pages, offsets: list[int]) -> PreparedFlip:
        return flips.prepare(self._bindings, pages, offsets)

    def flip(self, prepared: PreparedFlip) -> outside_views.Storages | None:
        """Points the model at the new tensors, and returns the old weights to free after the pause.

        If something outside the model has a view of a weight, it may instead return None, which
        asks the core to copy the version in.
        """
        # A request that the swap waited for may have changed the model's tensors.
        is_stale = not self._index.is_unchanged() or (self._is_simple and not self._can_skip_walk)
        if is_stale or self._outgoing is None:
            self.locate()
        outgoing, self._outgoing = self._outgoing, None
        assert outgoing is not None
        if not self._must_flip and outgoing.are_viewed() and self._prepare_copy(outgoing):
            return None
        flips.flip(self._bindings, prepared)
        self._served = prepared
        self.after_write()
        return outgoing

    def _prepare_copy(self, storages: outside_views.Storages) -> bool:
        """Makes the slots writable, and returns whether a copy can replace the flip."""
        if storages.are_shared_with_another_model(self._model):
            return False
        try:
            self._make_writable(self.locate())
        except Error:  # an expanded buffer counts as a view, but cannot be written
            return False
        return True

    def after_write(self) -> None:
        after_swap.bump_versions([*self._tensors(), *self._dtensors])
        if self._extra_state:
            module_state.set_extra_state(self._modules, self._extra_state)
        after_swap.notify(self._listeners)


def _adapters_in(model: Model, naming: Naming) -> tuple[list[str], list[str]]:
    """Returns the names of the active adapters, and those of the inactive adapters."""
    if not isinstance(model, torch.nn.Module):
        return [], []
    walk = Walk(model, None, naming)
    return sorted(walk.adapters), sorted(walk.inactive_adapters())


def _require_idle(name: str, changes: Sequence[Change]) -> None:
    if not are_zero(changes):
        raise Error(
            f"{name} has an active LoRA adapter in the engine, which would be added to weights "
            "that are merged already. Serve the base model, or publish with merge=False"
        )


def _sharded_by_fsdp(name: str) -> Error:
    return Error(
        f"{name} is sharded in the engine by FSDP, whose gathered copies a swap would not reach"
    )


def _refuse_fsdp2(model: torch.nn.Module) -> None:
    for prefix, module in model.named_modules():
        if is_fsdp2(type(module)):
            raise _sharded_by_fsdp(prefix or "the model")
