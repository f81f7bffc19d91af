"""An engine's tensors, as the places that versions go to."""

import ctypes
import math
import operator
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from weightsync import _native
from weightsync._errors import Error
from weightsync._tensors import DTYPES, Info, Shard, View, identity_of, view_of
from weightsync._walk import Walk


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

    def __init__(self, model: torch.nn.Module | Mapping[str, torch.Tensor]) -> None:
        if not isinstance(model, torch.nn.Module | Mapping):
            raise Error(f"the model must be a module or a dict of tensors, not {type(model)}")
        self._model = model
        self._tensors: list[list[torch.Tensor]] = []
        self.root: Any = None
        self.manifest, views = self._find()
        self.on_cpu = all(view[4] < 0 for view in views)
        self._is_written = False
        self._homes = Homes(model)
        self._outgoing: list[torch.Tensor] = []

    def _find(self) -> tuple[list[Info], list[View]]:
        walk = Walk(self._model)
        found: dict[Hashable, tuple[Info, View, list[torch.Tensor]]] = {}
        for name, value, role, lora in walk.entries:
            if isinstance(value, Shard | DTensor):
                raise Error(f"{name} is sharded in the engine, which must hold whole tensors")
            if lora and all(isinstance(f, Shard) or f.any() for f in (lora.b, lora.a)):
                raise Error(
                    f"{name} has an active LoRA adapter in the engine, which would be added "
                    "to weights that are merged already. Serve the base model"
                )
            view = view_of(value, name)
            info, _, tensors = found.setdefault(
                identity_of(value, view), (([], view[2], view[1], role), view, [])
            )
            info[0].append(name)
            tensors.append(value)
        self.root = walk.root
        self._tensors = [tensors for _, _, tensors in found.values()]
        return [info for info, _, _ in found.values()], [view for _, view, _ in found.values()]

    def will_be_written(self) -> None:
        """From now on, a tensor that lies in a mapped file is first detached from it."""
        self._is_written = True

    def locate(self) -> list[View]:
        """Where the slots are now: the engine may have replaced or moved its tensors."""
        manifest, views = self._find()
        if [info[0] for info in manifest] != [info[0] for info in self.manifest]:
            raise Error(
                "the engine's model has gained, lost or untied tensors; create its Receiver again"
            )
        if self._is_written:
            self._make_writable(views)
        else:
            self._outgoing = [tensors[0].detach() for tensors in self._tensors]
            if not self._homes.are_unchanged():
                self._homes = Homes(self._model)
        return views

    def _make_writable(self, views: list[View]) -> None:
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


def load_rules(model: Any) -> tuple[str, list[str]]:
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
