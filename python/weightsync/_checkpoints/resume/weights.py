"""Requests a model's weights from a checkpoint, after checking their shapes and dtypes."""

import functools
from collections.abc import Callable

import torch

from weightsync._checkpoints.state import places
from weightsync._checkpoints.state.holdings import RawTensor
from weightsync._checkpoints.state.stored import CheckpointReader, LoadedShards
from weightsync._errors import CheckpointError, Mismatch
from weightsync._model.tensors import CASTABLE, NAMES

Complain = Callable[[str], None]


class WeightLoader:
    """Tells the reader which saved tensor goes into each of the model's tensors.

    A tensor that does not fit is reported to `complain`, which raises if loading is strict.
    Otherwise that tensor is left unchanged.
    """

    def __init__(
        self, stored: CheckpointReader, complain: Complain, casts: bool, maps: bool
    ) -> None:
        self._stored, self._complain, self._casts, self._maps = stored, complain, casts, maps
        self.used: set[str] = set()
        stored.keeps_pages = maps

    def request_all(self, held: list[RawTensor], name_of: Callable[[RawTensor], str]) -> None:
        tied: dict[object, list[RawTensor]] = {}
        for each in held:
            tied.setdefault(each.shard.identity, []).append(each)
        if not self._casts:
            self._require_ties(held)
        for same in tied.values():
            names = [self._stored.ties.get(name_of(each), name_of(each)) for each in same]
            known = self._stored.catalog
            self.request(same[0], next((name for name in names if name in known), names[0]))

    def _require_ties(self, held: list[RawTensor]) -> None:
        identities = {each.name: each.shard.identity for each in held}
        for name, first in self._stored.ties.items():
            if len({identities[each] for each in (name, first) if each in identities}) > 1:
                self._complain(f"{name} was saved tied to {first}. Call tie_weights after to_empty")

    def request_non_persistent(self, held: RawTensor, is_alike: bool) -> None:
        """Requests a non-persistent buffer, which holds garbage after `to_empty`.

        Its module computes it from the settings, so it is loaded only if those match the saved ones
        (`is_alike`).
        """
        known, local = self._stored.catalog.get(held.name), held.shard.local
        fits = is_alike and known is not None and known.shape == tuple(local.shape)
        if fits and known and (known.dtype == local.dtype or local.is_meta):
            self.request(held, held.name)
        elif local.is_meta:
            raise CheckpointError(
                f"{held.name} is on the meta device, and is not in the checkpoint. Leave only the "
                "parameters there, as accelerate's init_empty_weights does"
            )

    def request(self, held: RawTensor, name: str) -> None:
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
            # Buffers may differ, because FSDP1 casts them at the first step.
            if not self._casts and not held.is_buffer:
                raise Mismatch(f"{message}. Pass strict=False to cast it")
        place = places.place_of(held.shard)
        if local.is_meta and (not self._maps or held.tensor is None):
            raise CheckpointError(
                f"{name} is on the meta device. Call to_empty, or pass mapped=True"
            )
        if local.is_meta or (self._maps and _can_be_mapped(held)):
            self._stored.request_shards(name, place, functools.partial(_adopt, held))
        else:
            self._stored.request(name, local, place)

    def require_equal(self, held: RawTensor) -> None:
        """Requires a quantised weight's part to equal the saved one, as `held` is only a copy."""

        def compare(shards: LoadedShards) -> None:
            saved = torch.empty_like(held.shard.local)
            places.fill(saved, places.place_of(held.shard), shards)
            if not torch.equal(saved, held.shard.local):
                raise Mismatch(f"{held.name} differs. Quantise the same base in the same way")

        if held.name in self._stored.catalog and held.shard.local.numel():
            self._stored.request_shards(held.name, places.place_of(held.shard), compare)


def _can_be_mapped(held: RawTensor) -> bool:
    """Whether the tensor can use the checkpoint file's pages in place of its own memory.

    A trained tensor would soon copy every page on write, and still keep the file from being freed.
    """
    tensor, local = held.tensor, held.shard.local
    if tensor is None or tensor.requires_grad or held.is_buffer or not local.numel():
        return False
    if hasattr(tensor, "CB"):  # an 8-bit layer computes from a second reference to its codes
        return False
    return tensor.is_cpu and tensor.is_contiguous() and tensor.data_ptr() == local.data_ptr()


def _adopt(held: RawTensor, shards: LoadedShards) -> None:
    """Replaces the tensor's memory with the mapped file's pages, or with a copy if it must."""
    tensor, local = held.tensor, held.shard.local
    assert tensor is not None
    value = shards[0][1] if shards else local
    is_shared = len(shards) == 1 and value.dtype == local.dtype
    if not is_shared or tensor.requires_grad or held.is_buffer:
        value = torch.empty_like(local, device="cpu")
        places.fill(value, places.whole(local.shape), shards)
    value = value.reshape(-1).view(tensor.dtype).view(tensor.shape)  # also for quantised codes
    if not tensor.is_meta:
        tensor.data = value
    elif isinstance(tensor, torch.nn.Parameter):
        torch.utils.swap_tensors(tensor, torch.nn.Parameter(value, tensor.requires_grad))
    else:
        torch.utils.swap_tensors(tensor, value)
