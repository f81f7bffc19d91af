"""Encodes Python values as JSON, without pickle. docs/formats.md lists the tags."""

import base64
import collections
import math
import pathlib
import sys
from collections.abc import Mapping
from typing import Any

import torch

from weightsync._errors import CheckpointError
from weightsync._model.tensors import DTYPES, NAMES, view_of

_SEQUENCES = {each.__name__: each for each in (tuple, set, frozenset, torch.Size)}
_MAPPINGS = {each.__name__: each for each in (dict, collections.OrderedDict, collections.Counter)}
_DEEPEST = 100


class Encoder:
    """Encodes values. It collects non-scalar tensors in `tensors`, for a separate file."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}

    def __call__(self, value: Any, name: str, depth: int = 0) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if isinstance(value, torch.Tensor):
            return {"$tensor": self._tensor(value, name)}
        if depth > _DEEPEST:
            raise CheckpointError(f"{name[:80]} nests deeper than {_DEEPEST} levels")

        def inner(each: Any, key: Any) -> Any:
            return self(each, f"{name}[{key!r}]", depth + 1)

        if isinstance(value, dict):
            tag = kind.__name__ if kind in _MAPPINGS.values() else "dict"
            if tag == "dict" and all(type(k) is str and not k.startswith("$") for k in value):
                return {key: inner(each, key) for key, each in value.items()}
            return {f"${tag}": [[inner(key, key), inner(each, key)] for key, each in value.items()]}
        if kind is list or kind in _SEQUENCES.values() or kind is collections.deque:
            items = [each if type(each) is int else inner(each, i) for i, each in enumerate(value)]
            if kind is collections.deque:
                return {"$deque": [items, value.maxlen]}
            return items if kind is list else {f"${kind.__name__}": items}
        return _simple(value, name)

    def _tensor(self, tensor: torch.Tensor, name: str) -> list[Any]:
        dtype = view_of(tensor, name).dtype
        if tensor.dim() == 0 and not tensor.is_complex():
            return [tensor.device.type, dtype, self(tensor.item(), name)]
        key = str(len(self.tensors))
        self.tensors[key] = tensor.detach()
        return [tensor.device.type, key]


def _simple(value: Any, name: str) -> Any:
    numpy = sys.modules.get("numpy")
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, pathlib.Path):
        return {"$path": str(value)}
    if isinstance(value, torch.dtype) and value in NAMES:
        return {"$dtype": NAMES[value]}
    if isinstance(value, torch.device):
        return {"$device": str(value)}
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind not in "OV":
        shape = list(value.shape) if isinstance(value, numpy.ndarray) else None
        return {"$numpy": [value.dtype.str, shape, base64.b64encode(value.tobytes()).decode()]}
    raise CheckpointError(
        f"{name} is a {type(value).__name__}, which cannot be saved without pickle. Give it as a "
        "dict, or as an object with state_dict and load_state_dict"
        + " (for a DataLoader, take torchdata's StatefulDataLoader)"
        * ("Loader" in str(type(value)))
    )


def decode(json: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(json, list):
        return [decode(each, tensors) for each in json]
    if not isinstance(json, dict):
        return json
    tag = next(iter(json), "")
    if not tag.startswith("$"):
        return {key: decode(each, tensors) for key, each in json.items()}
    tag, body = tag[1:], decode(json[tag], tensors)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](body)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(body))
    if tag == "tensor":
        device = body[0] if body[0] == "cuda" and torch.cuda.is_available() else "cpu"
        if len(body) == 2:
            return tensors[body[1]].to(device, copy=True)
        return torch.tensor(body[2], dtype=DTYPES[body[1]], device=device)
    if tag == "numpy":
        import numpy

        array = numpy.frombuffer(base64.b64decode(body[2]), body[0])
        return array[0] if body[1] is None else array.reshape(body[1]).copy()
    if tag == "deque":
        return collections.deque(*body)
    makers: dict[str, Any] = {
        "float": float,
        "bytes": base64.b64decode,
        "path": pathlib.Path,
        "dtype": DTYPES.__getitem__,
        "device": torch.device,
    }
    return makers[tag](body)
