"""An engine's tensors, as the places that versions go to."""

import ctypes
import math
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from weightsync import _native
from weightsync._adapters import change_nothing
from weightsync._errors import Error
from weightsync._slices import Slot, slots_of
from weightsync._tensors import DTYPES, UNKNOWN, Info, Shard, View, identity_of, view_of
from weightsync._walk import Walk
from weightsync._wrappers import is_fsdp2

Model = torch.nn.Module | Mapping[str, torch.Tensor] | Sequence[Slot]
Region = tuple[Sequence[int], Sequence[int]]  # offsets and extents


class Homes:
    """Which tensor or module is under which name. A check takes a tenth of the time of a walk."""

    def __init__(self, model: torch.nn.Module | Mapping[str, torch.Tensor]) -> None:
        self._tables: list[Mapping[str, Any]]
        if isinstance(model, torch.nn.Module):
            all_tables = ((m._modules, m._parameters, m._buffers) for m in model.modules())
            self._tables = [table for tables in all_tables for table in tables if table]
        else:
            self._tables = [model]
        self._residents = self._now()

    def _now(self) -> list[Any]:
        return [value for table in self._tables for value in table.values()]

    def are_unchanged(self) -> bool:
        now = self._now()
        return len(now) == len(self._residents) and all(map(operator.is_, now, self._residents))


class _OnGpu:
    """Bytes that torch can make a tensor over. The tensor keeps this, and this the pages."""

    def __init__(self, pages: _native.Pages, offset: int, size: int) -> None:
        self._pages = pages
        data = (pages.address + offset, False)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": data,
            "version": 2,
        }


class Slots:
    """The core calls these methods from its own threads, one at a time."""

    def __init__(self, model: Model, swap: str | None) -> None:
        self._is_by_hand = isinstance(model, list | tuple)
        self._model: Any = list(model) if isinstance(model, list | tuple) else model
        if not isinstance(self._model, torch.nn.Module | Mapping) and not (
            self._is_by_hand and all(isinstance(slot, Slot) for slot in self._model)
        ):
            raise Error(
                "the model must be a module or a dict of tensors, or a list that holds only "
                f"Slots, not {type(model)}"
            )
        self._tensors: list[list[torch.Tensor]] = []
        self._root: Any = None
        self.can_flip = not self._is_by_hand
        self.manifest, self._offsets, views = self._find()
        self.regions: list[Region] = [
            (offsets or [0] * len(view[2]), view[2])
            for offsets, view in zip(self._offsets, views, strict=True)
        ]
        if isinstance(model, torch.nn.Module) and not self.can_flip:
            _refuse_fsdp2(model)
        flips = (
            isinstance(model, torch.nn.Module)
            and self.can_flip
            and all(view[4] < 0 for view in views)
        )
        self.swap = str(swap) if swap is not None else "flip" if flips else "copy"
        self.prefix, self.ignored = _load_rules(self._root)
        self._homes = Homes(model if isinstance(model, torch.nn.Module | Mapping) else {})
        self._outgoing: list[torch.Tensor] = []

    def _entries(self) -> Iterator[tuple[str, torch.Tensor, int, Slot | None]]:
        if self._is_by_hand:
            yield from ((slot.name, slot.tensor, UNKNOWN, slot) for slot in self._model)
            return
        walk = Walk(self._model)
        self._root = walk.root
        for name, value, role, changes in walk.entries:
            if isinstance(value, Shard):
                raise _sharded_by_fsdp(name)
            if changes and not change_nothing(changes):
                raise Error(
                    f"{name} has an active LoRA adapter in the engine, which would be added "
                    "to weights that are merged already. Serve the base model"
                )
            if isinstance(value, DTensor):
                self.can_flip = False
                yield from ((name, slot.tensor, role, slot) for slot in slots_of(value, name))
            else:
                yield name, value, role, None

    def _find(self) -> tuple[list[Info], list[Sequence[int] | None], list[View]]:
        found: dict[Hashable, tuple[Info, Sequence[int] | None, View, list[torch.Tensor]]] = {}
        for name, tensor, role, slot in self._entries():
            view = view_of(tensor, name)
            shape, offsets = (slot.shape or (), slot.offsets) if slot else (view[2], None)
            identity = identity_of(tensor, view)
            info, _, _, tensors = found.setdefault(
                (identity, shape, offsets) if slot else identity,
                (([], shape, view[1], role), offsets, view, []),
            )
            info[0].append(name)
            tensors.append(tensor)
        slots = found.values()
        self._tensors = [slot[3] for slot in slots]
        return [s[0] for s in slots], [s[1] for s in slots], [s[2] for s in slots]

    def locate(self) -> list[View]:
        """Where the slots are now: the engine may have replaced or moved its tensors."""
        manifest, offsets, views = self._find()
        if [info[0] for info in manifest] != [info[0] for info in self.manifest]:
            raise Error(
                "the engine's model has gained, lost or untied tensors; create its Receiver again"
            )
        if offsets != self._offsets:
            raise Error("the engine's model has been sharded anew; create its Receiver again")
        if self.swap != "flip":
            self._make_writable(views)
        elif self.can_flip:
            self._outgoing = [tensors[0].detach() for tensors in self._tensors]
            if not self._homes.are_unchanged():
                self._homes = Homes(self._model)
        return views

    def _make_writable(self, views: list[View]) -> None:
        """A tensor that lies in a mapped file is detached from it."""
        spans = []
        for info, (address, dtype, shape, strides, device) in zip(
            self.manifest, views, strict=True
        ):
            if 0 in shape:
                continue
            reaches = [(extent - 1) * step for extent, step in zip(shape, strides, strict=True)]
            if any(reach == 0 and extent > 1 for extent, reach in zip(shape, reaches, strict=True)):
                raise Error(f"{info[0][0]} is an expanded view, which cannot be written; clone it")
            if device < 0:
                spans.append((address, (sum(reaches) + 1) * DTYPES[dtype].itemsize))
        _native.detach_from_files(spans)

    def prepare(self, pages: _native.Pages, offsets: list[int]) -> list[torch.Tensor]:
        """Tensors over a staged version. Each has a storage of its own, as savers expect."""
        memory: Any = (ctypes.c_char * pages.size).from_address(pages.address)
        memory.pages = pages
        prepared = []
        for (_, shape, name, _), offset, tensors in zip(
            self.manifest, offsets, self._tensors, strict=True
        ):
            count, dtype = math.prod(shape), DTYPES[name]
            with torch.inference_mode(tensors[0].is_inference()):
                if not count:
                    flat = torch.empty(0, dtype=dtype, device=tensors[0].device)
                elif pages.is_on_gpu:
                    held = _OnGpu(pages, offset, count * dtype.itemsize)
                    flat = torch.as_tensor(held, device=tensors[0].device).view(dtype)
                else:
                    flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)
                prepared.append(flat.view(shape))
        return prepared

    def flip(self, prepared: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the old weights, for the core to free after the pause."""
        if not self._homes.are_unchanged():  # by a request that the swap has waited for
            self.locate()
        # Unlike set_, this keeps the GIL, which a busy thread would be slow to give back.
        for tensors, new in zip(self._tensors, prepared, strict=True):
            for tensor in tensors:
                tensor.data = new
        outgoing, self._outgoing = self._outgoing, []
        return outgoing


def _sharded_by_fsdp(name: str) -> Error:
    return Error(
        f"{name} is sharded in the engine by FSDP, whose gathered copies a swap would not reach"
    )


def _refuse_fsdp2(model: torch.nn.Module) -> None:
    for prefix, module in model.named_modules():
        if is_fsdp2(type(module)):
            raise _sharded_by_fsdp(prefix or "the model")


def _load_rules(model: Any) -> tuple[str, list[str]]:
    """What from_pretrained lets a checkpoint get away with: a prefix, and tensors to ignore."""
    if not hasattr(model, "base_model_prefix"):
        return "", []
    ignored = sorted(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())
    buffers = [name for name, _ in model.named_buffers()]
    # Old checkpoints store these buffers, which models now compute.
    for name, pattern in (
        ("rotary_emb.inv_freq", r"rotary_emb\.inv_freq$"),
        ("position_ids", r"(^|\.)position_ids$"),
    ):
        if any(buffer.endswith(name) for buffer in buffers):
            ignored.append(pattern)
    return model.base_model_prefix, ignored
