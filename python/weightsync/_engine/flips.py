"""Points an engine's tensors at the memory that a version lies in."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from weightsync import _native
from weightsync._engine.loaders import memory_of
from weightsync._engine.slot_views import Place
from weightsync._model.hf_layout.parts import strides_of

_ALIGNMENT = 64  # of each slot in that memory


class Resident(NamedTuple):
    """Tensors over one memory. Unless that is one slot, `places` says where each slot is in it."""

    tensors: list[torch.Tensor]
    slots: list[int]
    places: Sequence[Place]

    def covers_all(self) -> bool:
        count = sum(math.prod(place.extents) for place in self.places)
        return not self.places or (
            count == self.tensors[0].numel() and self.tensors[0].is_contiguous()
        )

    def lies_in_order(self) -> bool:
        """Whether its slots, one after the other, are the tensor."""
        size = self.tensors[0].element_size()
        return all(
            place.strides == strides_of(place.shape)
            and place.extents == place.shape
            and place.skipped * size % _ALIGNMENT == 0
            for place in self.places
        )


class Prepared(NamedTuple):
    tensors: list[torch.Tensor]
    copies: list[tuple[torch.Tensor, torch.Tensor]]  # to and from, for slots that lie apart

    def all_tensors(self) -> list[torch.Tensor]:
        return self.tensors + [to for to, _ in self.copies]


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


def prepare(residents: list[Resident], pages: _native.Pages, offsets: list[int]) -> Prepared:
    """Each tensor has a storage of its own, as savers expect."""
    memory = memory_of(pages)

    def over(like: torch.Tensor, offset: int, shape: Sequence[int]) -> torch.Tensor:
        count = math.prod(shape)
        if not count:
            return torch.empty(shape, dtype=like.dtype, device=like.device)
        if pages.is_on_gpu:
            held = _OnGpu(pages, offset, count * like.element_size())
            return torch.as_tensor(held, device=like.device).view(like.dtype).view(shape)
        flat = torch.frombuffer(memory, dtype=like.dtype, count=count, offset=offset)
        return flat.view(shape).data  # which keeps no second tensor over the storage alive

    prepared = Prepared([], [])
    for resident in residents:
        like, starts = resident.tensors[0], [offsets[slot] for slot in resident.slots]
        placed = list(zip(starts, resident.places, strict=False))
        origins = {start - place.skipped * like.element_size() for start, place in placed}
        with torch.inference_mode(like.is_inference()):
            if not placed or (len(origins) == 1 and resident.lies_in_order()):
                prepared.tensors.append(over(like, min(origins, default=starts[0]), like.shape))
                continue
            prepared.tensors.append(own := like.detach().new_empty(like.shape))
            for start, place in placed:
                to = own.as_strided(place.extents, place.strides, place.skipped)
                prepared.copies.append((to, over(like, start, place.extents)))
    return prepared


def flip(residents: list[Resident], prepared: Prepared) -> None:
    if prepared.copies:
        with torch.inference_mode():
            for to, source in prepared.copies:
                to.copy_(source)
        if to.is_cuda:
            torch.cuda.current_stream(to.device).synchronize()
    # Unlike set_, this keeps the GIL, which a busy thread would be slow to give back.
    for resident, new in zip(residents, prepared.tensors, strict=True):
        for tensor in resident.tensors:
            tensor.data = new
