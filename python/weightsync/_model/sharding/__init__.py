"""Reads the shards of trainer frameworks, or refuses those that weightsync cannot read.

Publishing and resume state both read a model's shards through `Framework`. To add a framework,
write a module that fits it, and list that in `_FRAMEWORKS` of module_kinds.py.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import torch

from weightsync._model.tensors import Shard

# The module that has a parameter, the parameter's name there, and this rank's shard of it.
PlacedShard = tuple[torch.nn.Module, str, Shard | torch.Tensor]
# By a shard's identity: the id of the parameter that the optimizer steps for it, and where the
# shard begins in that parameter if it is a flat one.
OptimizerParameters = dict[Hashable, tuple[int, int | None]]


class GatheredShards(list[PlacedShard]):
    """Copies of shards, which a collective has made."""


class Framework(Protocol):
    """A unit is a module whose parameters, and those of its children, the framework shards."""

    LISTS_ONLY_GATHERED: bool
    """Whether `shards_of` lists only the parameters whose modules now hold a gathered copy."""

    def shards_of(self, unit: Any, may_gather: bool) -> Sequence[PlacedShard]:
        """Returns the unit's shards that are not the modules' own parameters, without nested units.

        If `may_gather` is set, it may return GatheredShards, which are of no use for loading.
        """

    def layout_of(self, unit: Any) -> object:
        """Returns all that `shards_of` depends on, for fingerprints.py to record. It must be quick.

        The result may hold numbers, the unit's own strings and tensors, and lists of these.
        """

    def optimizer_parameters(self, unit: Any, shards: Sequence[PlacedShard]) -> OptimizerParameters:
        """Returns an entry for each of `shards` that the optimizer does not step directly."""

    def reshard(self, unit: Any) -> None:
        """Frees the gathered copy that a forward pass has left, which would hide loaded weights."""
