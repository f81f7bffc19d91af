"""For merge=False: lists an adapter as tensors of its own, next to unchanged base weights."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from weightsync._model.bitsandbytes import Quantised
from weightsync._model.module_kinds import ModuleKind, classify, is_pretrained
from weightsync._model.peft.adapters import Changes, Tokens, Value
from weightsync._model.tensors import Shard, constant

SETTINGS = (".lora_scale", ".token_indices")  # these tensors are compared, and never sent


def tensors_of(layer: Any, prefix: str, changes: Changes) -> Iterator[tuple[str, Value]]:
    """Yields an adapter layer's tensors, under the names that PEFT saves them by."""
    for target, change in changes:
        if isinstance(change, Tokens):
            if not layer.tied_adapter:
                yield f"{prefix}trainable_tokens_delta", change.rows
                yield _setting(f"{prefix}token_indices", change.indices, change.rows)
        elif target == "bias" and "parameter_name" not in layer.__dict__:
            yield f"{prefix}lora_B.bias", change.b
        else:
            name = "lora_embedding_{}" if layer.lora_embedding_A else "lora_{}.weight"
            yield prefix + name.format("A"), change.a
            yield prefix + name.format("B"), change.b
            if change.magnitude is not None:
                yield f"{prefix}lora_magnitude_vector", change.magnitude
            yield _setting(f"{prefix}lora_scale", (change.scale,), change.a)


def with_quantised_as_stored(entries: list[Any]) -> list[Any]:
    """Replaces each quantised weight by its codes and scales, so that it is compared as stored."""
    return [
        (key, tensor, role, changes)
        for name, value, role, changes in entries
        for key, tensor in (
            value.as_stored(name) if isinstance(value, Quantised) else [(name, value)]
        )
    ]


def resized_embeddings(modules: Mapping[str, Any]) -> set[str]:
    """Returns the names of the embeddings' tensors if the vocabulary has been resized.

    The base model lacks their new rows, so they go with the adapter, as in PEFT's own saves.
    """
    model = next(filter(is_pretrained, modules.values()), None)
    if model is None:
        return set()
    kind: Any = type(model.config)
    before = _vocabulary_in(kind, model.config.name_or_path)
    if before in (None, _vocabulary_of(model.config)):
        return set()
    layers = []
    with contextlib.suppress(AttributeError, NotImplementedError):  # a pipeline stage may lack them
        layers += [model.get_output_embeddings()]
        layers += [model.get_input_embeddings()]
    inner = {each for layer in layers if layer is not None for each in layer.modules()}
    names = (prefix for prefix, module in modules.items() if module in inner)
    return {prefix + last for prefix in names for last in ("weight", "bias")}


def _vocabulary_of(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


@functools.lru_cache(maxsize=16)
def _vocabulary_in(kind: Any, source: str) -> int | None:
    with contextlib.suppress(Exception):  # the model may have been built from a config alone
        if source and "vocab_size" in str(kind.get_config_dict(source, local_files_only=True)[0]):
            return _vocabulary_of(kind.from_pretrained(source, local_files_only=True))
    return None


def cast_4bit_biases(model: Any) -> None:
    """Gives each 4-bit layer's bias the dtype that its first forward pass would."""
    for layer in model.modules():
        dtype = layer.__dict__.get("compute_dtype")
        bias = layer._parameters.get("bias")
        if classify(layer.__class__)[0] is ModuleKind.QUANTISED and dtype and bias is not None:
            bias.data = bias.data.to(dtype)


def _setting(name: str, values: tuple[float, ...], beside: Value) -> tuple[str, torch.Tensor]:
    device = (beside.local if isinstance(beside, Shard) else beside).device
    return name, _tensor(name, values, device)


@functools.lru_cache(maxsize=1 << 16)
def _tensor(name: str, values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """Caches one tensor for each name, as tensors that share memory would count as tied."""
    with torch.inference_mode(False):
        return constant(torch.tensor(values, dtype=torch.float32).view(torch.int32), device)
