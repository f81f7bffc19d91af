"""Detects views of an engine's weights from outside its model, which a flip would leave stale."""

import operator
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

# The models of this process's publishers and receivers.
_MODELS: "weakref.WeakKeyDictionary[object, Any]" = weakref.WeakKeyDictionary()


def register(owner: object, model: Any) -> None:
    _MODELS[owner] = model


class Storages:
    """The storages that hold the weights now. This object keeps them alive."""

    def __init__(self, weights: Iterable[torch.Tensor], others: Iterable[torch.Tensor]) -> None:
        """`others` are weightsync's own tensors, whose references to a storage do not count."""
        tensors = {id(tensor): tensor for tensor in weights if tensor.numel()}
        self._storages = [tensor.untyped_storage() for tensor in tensors.values()]
        users = Counter(storage._cdata for storage in self._storages)
        for tensor in others:
            if (key := tensor.untyped_storage()._cdata) in users:
                users[key] += 1
        self._keys = list(users)
        self._known = [count + 1 for count in users.values()]  # +1 for the Python storage object

    def belong_to(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether each of the storages is that of one of these tensors."""
        return {tensor.untyped_storage()._cdata for tensor in tensors}.issuperset(self._keys)

    def are_viewed(self) -> bool:
        return any(map(operator.gt, map(torch._C._storage_Use_Count, self._keys), self._known))

    def are_shared_with_another_model(self, own: Any) -> bool:
        """If so, a copy into the storages would change a trainer, or an unpaused engine."""
        keys = set(self._keys)
        return any(
            tensor.untyped_storage()._cdata in keys
            for model in list(_MODELS.values())
            if model is not own
            for tensor in _plain_tensors_of(model)
        )


def _plain_tensors_of(model: Any) -> Iterator[torch.Tensor]:
    model = getattr(model, "__self__", model)
    tensors: Iterable[Any] = ()
    if isinstance(model, torch.nn.Module):
        tensors = [*model.parameters(), *model.buffers()]
    elif isinstance(model, Mapping):
        tensors = list(model.values())
    for tensor in tensors:
        local = getattr(tensor, "_local_tensor", tensor)
        if type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout is torch.strided:
            yield local
