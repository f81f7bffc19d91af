"""Asks for a model's weights from resume state."""

import functools
from collections.abc import Callable

import torch

from weightsync._checkpoints.state import places
from weightsync._checkpoints.state.holdings import Held
from weightsync._checkpoints.state.stored import Pieces, Stored
from weightsync._errors import CheckpointError, Mismatch
from weightsync._model.tensors import CASTABLE, NAMES

Complain = Callable[[str], None]


class Loader:
    """`complain` raises if loading is strict. What it is told of is otherwise left as it is."""

    def __init__(self, stored: Stored, complain: Complain, casts: bool, maps: bool) -> None:
        self._stored, self._complain, self._casts, self._maps = stored, complain, casts, maps
        self.used: set[str] = set()
        stored.keeps_pages = maps

    def want_all(self, held: list[Held], name_of: Callable[[Held], str]) -> None:
        tied: dict[object, list[Held]] = {}
        for each in held:
            tied.setdefault(each.shard.identity, []).append(each)
        if not self._casts:
            self._require_ties(held)
        for same in tied.values():
            names = [self._stored.ties.get(name_of(each), name_of(each)) for each in same]
            known = self._stored.catalog
            self.want(same[0], next((name for name in names if name in known), names[0]))

    def _require_ties(self, held: list[Held]) -> None:
        identities = {each.name: each.shard.identity for each in held}
        for name, first in self._stored.ties.items():
            if len({identities[each] for each in (name, first) if each in identities}) > 1:
                self._complain(f"{name} was saved tied to {first}. Call tie_weights after to_empty")

    def want_passing(self, held: Held, is_alike: bool) -> None:
        """A buffer that its module works out. After `to_empty`, it holds nothing of use."""
        known, local = self._stored.catalog.get(held.name), held.shard.local
        fits = is_alike and known is not None and known.shape == tuple(local.shape)
        if fits and known and (known.dtype == local.dtype or local.is_meta):
            self.want(held, held.name)
        elif local.is_meta:
            raise CheckpointError(
                f"{held.name} is on the meta device, and is not in the checkpoint. Leave only the "
                "parameters there, as accelerate's init_empty_weights does"
            )

    def want(self, held: Held, name: str) -> None:
        known, local = self._stored.catalog.get(name), held.shard.local
        self.used.add(name)
        if known is None:
            return self._complain(f"{name} is not in the checkpoint")
        if known.shape != tuple(held.shard.shape):
            return self._complain(
                f"{name} is {list(held.shard.shape)}, and was saved as {list(known.shape)}"
            )
        if known.dtype != local.dtype:
            message = f"{name} is {local.dtype}, and was saved as {known.dtype}"
            if NAMES[known.dtype] not in CASTABLE or NAMES[local.dtype] not in CASTABLE:
                return self._complain(message)
            if not self._casts and not held.is_buffer:  # which FSDP1 casts at the first step
                raise Mismatch(f"{message}. Pass strict=False to cast it")
        place = places.place_of(held.shard)
        if local.is_meta and (not self._maps or held.tensor is None):
            raise CheckpointError(
                f"{name} is on the meta device. Call to_empty, or pass mapped=True"
            )
        if local.is_meta or (self._maps and _can_be_mapped(held)):
            self._stored.want_pieces(name, place, functools.partial(_adopt, held))
        else:
            self._stored.want(name, local, place)

    def want_equal(self, held: Held) -> None:
        """For a part of a quantised weight of which `held` has only a copy."""

        def compare(pieces: Pieces) -> None:
            saved = torch.empty_like(held.shard.local)
            places.fill(saved, places.place_of(held.shard), pieces)
            if not torch.equal(saved, held.shard.local):
                raise Mismatch(f"{held.name} differs. Quantise the same base in the same way")

        if held.name in self._stored.catalog and held.shard.local.numel():
            self._stored.want_pieces(held.name, places.place_of(held.shard), compare)


def _can_be_mapped(held: Held) -> bool:
    """A trained tensor would soon have pages of its own, and yet keep the file from being freed."""
    tensor, local = held.tensor, held.shard.local
    if tensor is None or tensor.requires_grad or held.is_buffer or not local.numel():
        return False
    if hasattr(tensor, "CB"):  # an 8-bit layer computes from a second reference to its codes
        return False
    return tensor.is_cpu and tensor.is_contiguous() and tensor.data_ptr() == local.data_ptr()


def _adopt(held: Held, pieces: Pieces) -> None:
    tensor, local = held.tensor, held.shard.local
    assert tensor is not None
    value = pieces[0][1] if pieces else local
    is_shared = len(pieces) == 1 and value.dtype == local.dtype
    if not is_shared or tensor.requires_grad or held.is_buffer:
        value = torch.empty_like(local, device="cpu")
        places.fill(value, places.whole(local.shape), pieces)
    value = value.reshape(-1).view(tensor.dtype).view(tensor.shape)  # of quantised codes too
    if not tensor.is_meta:
        tensor.data = value
    elif isinstance(tensor, torch.nn.Parameter):
        torch.utils.swap_tensors(tensor, torch.nn.Parameter(value, tensor.requires_grad))
    else:
        torch.utils.swap_tensors(tensor, value)
