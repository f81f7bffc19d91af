"""Presents an engine's tensors to the core as slots, which versions are written to."""

import contextlib
import itertools
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from weightsync._engine import after_swap, flips, outside_views
from weightsync._engine.engine_model import EngineModel
from weightsync._engine.flips import PreparedFlip, SlotBinding
from weightsync._engine.idle_adapters import IdleAdapterCheck
from weightsync._engine.located import LocatedSlots, WalkRecord
from weightsync._engine.slices import Slot, slots_of
from weightsync._engine.slot_views import SlotView, places_of, views_at
from weightsync._errors import Error
from weightsync._model import computed, fingerprints, module_state
from weightsync._model.bitsandbytes import Quantised
from weightsync._model.configs import ConfigReader
from weightsync._model.hf_layout.load_rules import load_rules_of
from weightsync._model.hf_layout.names import Names, Naming
from weightsync._model.module_kinds import is_fsdp2
from weightsync._model.peft import unmerged
from weightsync._model.tensors import (
    ADAPTER,
    BUFFER,
    UNKNOWN,
    Shard,
    constant,
    identity_of,
    is_constant,
    view_of,
)
from weightsync._model.walk import Entry, Walk
from weightsync._native import Pages, Region, Role, SlotViews, TensorInfo, TensorView

Model = torch.nn.Module | Mapping[str, torch.Tensor] | Sequence[Slot]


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
    fixed at construction, but the tensors may move, so the core calls `locate` before it writes.
    That walks the model only if its fingerprint has changed. A swap then takes one of two paths:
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
        self._tensors: list[torch.Tensor] = []  # of all bindings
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
        held: Any = self._model
        self._root = [slot.tensor for slot in held] if self._is_slot_list else held
        self._fingerprint_options = fingerprints.FingerprintOptions(
            is_engine=True, reads_requires_grad=False, follows_active_adapter=self._adapter is None
        )
        self.require_idle_adapter = IdleAdapterCheck(self._model, naming, self._adapter)
        self._has_idle_adapters = False  # whether it has adapter layers that get no slots
        self._found = WalkRecord()
        slots, located = self._walk_to_slots(is_paused=False)
        if self._has_idle_adapters:
            self.require_idle_adapter(False)
        self._slots = slots
        self._can_recall = False
        self._located: LocatedSlots | None = located  # None after a walk that has failed
        # An engine that flips moves between a few buffers, so each buffer's result is kept.
        self._located_in = weakref.WeakKeyDictionary[PreparedFlip, LocatedSlots]()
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
        self._served = PreparedFlip()
        self._outgoing: outside_views.Storages | None = None
        outside_views.register(self, model)

    def _walk(self) -> Walk:
        walk = Walk(self._model, self._adapter, self._naming, not self.may_have_adapter)
        found = self._found
        found.objects = [
            value
            for _, value, _, _ in walk.entries
            if not (is_constant(value) or isinstance(value, Quantised))
        ]
        self._has_idle_adapters = walk.has_adapter_layers and not self.may_have_adapter
        if self.may_have_adapter:
            found.quantised = {
                key
                for name, value, _, _ in walk.entries
                if isinstance(value, Quantised)
                for key, _ in value.as_stored(name)
            }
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
                            own_copy = constant(value.clone(), value.device)
                            value = self._settings.setdefault((adapter, name), own_copy)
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
        for name, value, role, _ in [*walk.entries, *self._of_inactive_adapters(walk)]:
            if name in names.skipped:
                continue
            if isinstance(value, Quantised):
                raise Error(f"{name} is quantised by bitsandbytes in the engine. Serve it dense")
            if isinstance(value, Shard):
                if value.chunk or value.splits or value.axis is not None:
                    raise _sharded_by_fsdp(name)
                value, self.can_flip = value.local, False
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
            is_own = is_constant(tensor) or name in self._extra_state
            if not (is_own or name in self._found.quantised):
                self._found.tensors.append(tensor)
                self._found.views.append(view)
            if names and name in names.moves:
                places = self._places_in(name, tensor, slot)
                slots = list(range(len(found), len(found) + len(places)))
                bindings[name, identity] = SlotBinding([tensor], slots, places)
                for place, within in zip(places, views_at(places, view), strict=True):
                    found.append(_FoundSlot([place.name], place.shape, role, place.offsets, within))
                continue
            shape, offsets = (slot.shape or (), slot.offsets) if slot else (tensor.shape, None)
            key = (identity, shape, offsets) if slot else identity
            if (binding := bindings.get(key)) is None:
                binding = bindings[key] = SlotBinding([], [len(found)], ())
                found.append(_FoundSlot([], shape, role, offsets, view))
            binding.tensors.append(tensor)
            found[binding.slots[0]].names.append(names.renamed.get(name, name) if names else name)
        self._bindings = list(bindings.values())
        self._tensors = [tensor for binding in self._bindings for tensor in binding.tensors]
        return found

    def _walk_to_slots(self, is_paused: bool) -> tuple[list[_FoundSlot], LocatedSlots]:
        # Requests may change the model during the walk, even for a moment only.
        before = fingerprints.fingerprint_of(self._root, self._fingerprint_options)
        try:
            slots = self._find_slots()
        finally:
            found, self._found = self._found, WalkRecord()
        # A request that disables an adapter for a moment changes which `modules_to_save` is found.
        found.is_repeatable = is_paused or not self._has_idle_adapters
        is_stable = before.is_unchanged(self._root) and found.are_all_in(before)
        names, views = [slot.names[0] for slot in slots], [slot.view for slot in slots]
        return slots, LocatedSlots(names, views, before if is_stable else None, found)

    def _locate(self, is_paused: bool) -> LocatedSlots:
        """Finds the slots, as the engine may have replaced or moved its tensors."""
        known = self._located_in.get(self._served, self._located)
        if known and known.still_holds(self._root, is_paused):
            self._located = known
            return known
        last, self._located = self._located, None
        # The other flip buffers' results stay valid only if the model keeps its tensor objects.
        others = dict(self._located_in) if last and last.has_same_tensors(self._root) else {}
        self._located_in.clear()
        bindings, tensors, self._can_recall = self._bindings, self._tensors, False
        slots, located = self._walk_to_slots(is_paused)
        try:
            _require_same(slots, self._slots)
        except Error:
            self._can_recall = _storage_addresses(self._tensors) <= _storage_addresses(tensors)
            self._bindings, self._tensors = bindings, tensors
            raise
        if last and last.has_same_tensors(self._root):
            self._located_in.update(others)
        self._located = self._located_in[self._served] = located
        return located

    def locate(self, is_paused: bool) -> SlotViews:
        located = self._locate(is_paused)
        if self._has_idle_adapters:
            self._can_recall = False
            self.require_idle_adapter(is_paused)
        if self.swap != "flip":
            located.make_writable()
        elif self.can_flip:
            self._outgoing = self._storages_of(located)
        return located.views

    def last_known_views(self) -> SlotViews | None:
        """Returns where the known tensors are, after a `locate` that a request may have failed.

        For example, transformers' tensor parallelism replaces each DTensor with its local tensor
        while the layer runs.
        """
        if not self._can_recall:
            return None
        views: dict[int, TensorView] = {}
        for tensors, slots, places in self._bindings:
            view = view_of(tensors[0], self._slots[slots[0]].names[0])
            views.update(zip(slots, views_at(places, view) if places else [view], strict=True))
        return SlotViews([views[slot] for slot in range(len(views))])

    def _storages_of(self, located: LocatedSlots) -> outside_views.Storages:
        """Caches the result on the served flip buffer, so that it is freed with that buffer."""
        served = self._served
        if served.storages and served.storages[0] is located:
            return served.storages[1]
        storages = outside_views.Storages(self._tensors, served.all_tensors())
        served.storages = (located, storages) if storages.belong_to(served.tensors) else None
        return storages

    def hold(self) -> object:
        """Returns an object that keeps the tensors' present memory alive."""
        return [tensor.untyped_storage() for tensor in self._tensors]

    def prepare(self, pages: Pages, offsets: list[int]) -> PreparedFlip:
        return flips.prepare(self._bindings, pages, offsets)

    def flip(self, prepared: PreparedFlip) -> outside_views.Storages | None:
        """Points the model at the new tensors, and returns the old weights to free after the pause.

        If something outside the model has a view of a weight, it may instead return None, which
        asks the core to copy the version in.
        """
        # A request that the swap waited for may have changed the model's tensors.
        is_known = self._located and self._located.has_same_tensors(self._root)
        if not is_known or self._outgoing is None:
            self.locate(is_paused=True)
        outgoing, self._outgoing = self._outgoing, None
        assert outgoing is not None
        if not self._must_flip and outgoing.are_viewed() and self._prepare_copy(outgoing):
            return None
        flips.flip(self._bindings, self._tensors, prepared)
        self._served = prepared
        self.after_write()
        return outgoing

    def _prepare_copy(self, storages: outside_views.Storages) -> bool:
        """Makes the slots writable, and returns whether a copy can replace the flip."""
        if storages.are_shared_with_another_model(self._model):
            return False
        try:
            self._locate(is_paused=True).make_writable()
        except Error:  # an expanded buffer counts as a view, but cannot be written
            return False
        return True

    def require_unshared(self) -> None:
        if outside_views.Storages(self._tensors, ()).are_shared_with_another_model(self._model):
            raise Error(
                "the GPU has no room for a flip, and a copy would overwrite a trainer or another "
                "engine that shares the model's memory"
            )

    def after_write(self) -> None:
        after_swap.bump_versions(self._tensors)
        after_swap.bump_versions(self._dtensors)
        if self._extra_state:
            module_state.set_extra_state(self._modules, self._extra_state)
        after_swap.notify(self._listeners)


def _require_same(found: list[_FoundSlot], declared: list[_FoundSlot]) -> None:
    for now, before in itertools.zip_longest(found, declared):
        if not now or not before or now.names != before.names:
            raise Error(
                f"the engine's model has gained, lost or untied tensors, or tied them, at or "
                f"before {(now or before).names[0]}; create its Receiver again"
            )
    if [slot.offsets for slot in found] != [slot.offsets for slot in declared]:
        raise Error("the engine's model has been sharded anew; create its Receiver again")
    for now, before in zip(found, declared, strict=True):
        if now.view.shape != before.view.shape or now.view.dtype != before.view.dtype:
            raise Error(
                f"{now.names[0]} has changed shape or dtype in the engine; "
                "create its Receiver again"
            )


def _storage_addresses(tensors: list[torch.Tensor]) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tensors if not is_constant(each)}


def _adapters_in(model: Model, naming: Naming) -> tuple[list[str], list[str]]:
    """Returns the names of the active adapters, and those of the inactive adapters."""
    if not isinstance(model, torch.nn.Module):
        return [], []
    walk = Walk(model, None, naming)
    return sorted(walk.adapters), sorted(walk.inactive_adapters())


def _sharded_by_fsdp(name: str) -> Error:
    return Error(
        f"{name} is sharded in the engine by FSDP, whose gathered copies a swap would not reach"
    )


def _refuse_fsdp2(model: torch.nn.Module) -> None:
    for prefix, module in model.named_modules():
        if is_fsdp2(type(module)):
            raise _sharded_by_fsdp(prefix or "the model")
