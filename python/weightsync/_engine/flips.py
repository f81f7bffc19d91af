"""Flips: points an engine's tensors at the buffer that holds a new version."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from weightsync import _native
from weightsync._engine.outside_views import Storages
from weightsync._engine.pages import memory_of, tensor_on_gpu
from weightsync._engine.slot_views import SlotView
from weightsync._model.hf_layout.parts import strides_of

_ALIGNMENT = 64  # bytes, of each slot in the buffer


class SlotBinding(NamedTuple):
    """Binds engine tensors that share one memory (tied tensors) to their slots.

    `slots` are indices into the manifest. `places` is empty if the tensor is exactly one slot.
    Otherwise it says where each slot lies in the tensor.
    """

    tensors: list[torch.Tensor]
    slots: list[int]
    places: Sequence[SlotView]

    def covers_tensor(self) -> bool:
        """Whether the slots cover every element of the tensor."""
        count = sum(math.prod(place.extents) for place in self.places)
        return not self.places or (
            count == self.tensors[0].numel() and self.tensors[0].is_contiguous()
        )

    def is_packed(self) -> bool:
        """Whether the tensor is its slots laid end to end, each at an aligned offset."""
        size = self.tensors[0].element_size()
        return all(
            place.strides == strides_of(place.shape)
            and place.extents == place.shape
            and place.start_element * size % _ALIGNMENT == 0
            for place in self.places
        )


@dataclasses.dataclass(eq=False)
class PreparedFlip:
    """The tensors that a flip will install, one for each SlotBinding."""

    tensors: list[torch.Tensor] = dataclasses.field(default_factory=list)
    values: list[torch.Tensor] = dataclasses.field(default_factory=list)
    """The same tensors, once for each of the engine's tensors in the bindings."""
    copies: list[tuple[torch.Tensor, torch.Tensor]] = dataclasses.field(default_factory=list)
    """Pairs of (to, from), for slots that are not adjacent."""
    source: tuple[_native.Pages, list[int]] | None = None
    """The pages, and each slot's offset in them."""
    addresses: list[int] = dataclasses.field(default_factory=list)
    storages: tuple[object, Storages] | None = None
    """The storages of the model while it serves these tensors, and the walk that found them."""

    def all_tensors(self) -> list[torch.Tensor]:
        return self.tensors + [to for to, _ in self.copies]


def prepare(bindings: list[SlotBinding], pages: _native.Pages, offsets: list[int]) -> PreparedFlip:
    """Builds the new tensors over `pages`, before the pause.

    Each tensor gets a storage of its own, as code that saves a model expects. A tensor whose slots
    are not adjacent in `pages` gets new memory, which `flip` copies them into.
    """
    memory = memory_of(pages)

    def over(like: torch.Tensor, offset: int, shape: Sequence[int]) -> torch.Tensor:
        count = math.prod(shape)
        if not count:
            return torch.empty(shape, dtype=like.dtype, device=like.device)
        if pages.is_on_gpu:
            return tensor_on_gpu(pages, offset, like.dtype, shape, like.device)
        flat = torch.frombuffer(memory, dtype=like.dtype, count=count, offset=offset)
        return flat.view(shape).data  # `.data` drops the base tensor's hold on the storage

    prepared = PreparedFlip(source=(pages, offsets))
    for binding in bindings:
        like, starts = binding.tensors[0], [offsets[slot] for slot in binding.slots]
        placed = list(zip(starts, binding.places, strict=False))
        origins = {start - place.start_element * like.element_size() for start, place in placed}
        with torch.inference_mode(like.is_inference()):
            if not placed or (len(origins) == 1 and binding.is_packed()):
                prepared.tensors.append(over(like, min(origins, default=starts[0]), like.shape))
                continue
            prepared.tensors.append(own := like.detach().new_empty(like.shape))
            for start, place in placed:
                to = own.as_strided(place.extents, place.strides, place.start_element)
                prepared.copies.append((to, over(like, start, place.extents)))
    pairs = zip(bindings, prepared.tensors, strict=True)
    prepared.values = [new for binding, new in pairs for _ in binding.tensors]
    prepared.addresses = _addresses_of(prepared)
    return prepared


def _addresses_of(prepared: PreparedFlip) -> list[int]:
    return list(map(torch.Tensor.data_ptr, prepared.tensors))


def flip(bindings: list[SlotBinding], tensors: list[torch.Tensor], prepared: PreparedFlip) -> None:
    """`tensors` are those of all the bindings, in order."""
    # While the model last served these tensors, `share_memory_` may have moved their storages.
    if prepared.source and _addresses_of(prepared) != prepared.addresses:
        vars(prepared).update(vars(prepare(bindings, *prepared.source)))
    if prepared.copies:
        with torch.inference_mode():
            for to, source in prepared.copies:
                to.copy_(source)
        if to.is_cuda:
            torch.cuda.current_stream(to.device).synchronize()
    # Unlike `set_`, assigning `.data` keeps the GIL, which a busy thread would be slow to give
    # back.
    for tensor, new in zip(tensors, prepared.values, strict=True):
        tensor.data = new
