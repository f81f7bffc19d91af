"""Describes each PEFT layer as changes to its base layer's tensors that match its forward pass."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from weightsync._errors import Error
from weightsync._model.tensors import Shard, constant

Value = torch.Tensor | Shard
Choice = str | Literal[False] | None  # a name, False for no adapter, or None for the active ones


class Lora(NamedTuple):
    """The Python side of Adapter in trainer_side/model/model.h."""

    a: Value
    b: Value
    transposed: bool
    scale: float
    experts: int = 1
    magnitude: Value | None = None


class Tokens(NamedTuple):
    rows: Value
    indices: tuple[int, ...]


Change = Lora | Tokens
Changes = list[tuple[str, Change]]  # each with the name of its parameter

_DORA = {f"Dora{kind}Variant" for kind in ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d")}
_ALSO_LINEAR = ("Conv1D", "FalconLinear")
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def checked_choice(adapter: Choice) -> Choice:
    if adapter is None or adapter is False or isinstance(adapter, str):
        return adapter
    raise Error(f"adapter must be an adapter's name, False or None, not {adapter!r}")


class Adapters:
    """Reads the chosen adapters from PEFT's layers during one walk.

    `parameters_of` returns a module's own parameters, through any wrapping and sharding.
    """

    def __init__(self, choice: Choice, parameters_of: Callable[[Any], Mapping[str, Any]]) -> None:
        self._choice = choice
        self.follows_model = choice is None
        self._parameters_of = parameters_of
        self._names: set[str] = set()
        self.used: set[str] = set()
        self.has_merged = False

    def require_choice_found(self) -> None:
        if isinstance(self._choice, str) and self._choice not in self._names:
            known = ", ".join(map(repr, sorted(self._names))) or "none"
            raise Error(f"the model has no adapter {self._choice!r}. It has {known}")

    def wanted(self, layer: Any, held: Any) -> list[str]:
        """Returns the chosen adapters among those that the layer holds, in order."""
        if self._choice is None:
            return [] if layer.disable_adapters else [n for n in layer.active_adapters if n in held]
        self._names.update(held)
        return [self._choice] if self._choice is not False and self._choice in held else []

    def _unmerged(self, layer: Any, held: Container[str], name: str, is_stale: bool) -> list[str]:
        """Returns the chosen adapters that PEFT has not already merged into the layer.

        `is_stale` means that PEFT's merge went into a gathered copy, and not into the shards.
        """
        wanted, merged = self.wanted(layer, held), layer.merged_adapters
        self.used.update(wanted)
        if not merged:
            return wanted
        self.has_merged = True
        if is_stale or (layer.disable_adapters if self._choice is None else wanted != merged):
            raise Error(f"{name} has an adapter merged in for the moment. Unmerge it first")
        return []

    def of_tokens(self, layer: Any, base: Any, name: str, is_stale: bool) -> Changes:
        deltas, held = layer._modules["trainable_tokens_delta"], layer.token_indices
        # If none of the layer's adapters is active, its next forward pass would unmerge.
        adapters = self._unmerged(layer, held, name, is_stale or not self.wanted(layer, held))
        if adapters:
            _require_linear(base, name, "trainable tokens")
        return [
            ("weight", Tokens(self._parameters_of(deltas)[n], tuple(held[n]))) for n in adapters
        ]

    def of_lora(self, layer: Any, base: Any, name: str, is_stale: bool) -> Changes:
        changes: Changes = []
        for adapter in self._unmerged(layer, layer.r, name, is_stale):
            try:
                lora = self._factors(layer, adapter, name)
            except KeyError:
                raise unsupported(
                    name, "LoRA whose factors are pruned or otherwise computed"
                ) from None
            if variant := layer.lora_variant.get(adapter):
                if type(variant).__name__ not in _DORA:
                    raise unsupported(name, type(variant).__name__)
                if any(target == "bias" for target, _ in changes):
                    raise unsupported(name, "DoRA on top of lora_bias")
                dora = layer._modules["lora_magnitude_vector"]._modules[adapter]
                lora = lora._replace(magnitude=self._parameters_of(dora)["weight"])
            if target := layer.__dict__.get("parameter_name"):
                is_swapped = layer.__dict__.get("_did_swap_in_out_features", False)
                transposed = layer.num_experts > 1 and not is_swapped
                lora = lora._replace(transposed=transposed, experts=layer.num_experts)
            elif type(base) is not torch.nn.Linear:
                _require_linear(base, name, "LoRA")
                lora = lora._replace(transposed=_is_transposed(layer, base, adapter, name))
            changes.append((target or "weight", lora))
            if layer.lora_bias.get(adapter):
                changes.append(("bias", self._bias(layer, base, adapter, name)))
        return changes

    def _factors(self, layer: Any, adapter: str, name: str) -> Lora:
        modules, scale = layer._modules, float(layer.scaling[adapter])
        if adapter in modules["lora_A"]._modules:
            of_a = self._parameters_of(modules["lora_A"]._modules[adapter])
            of_b = self._parameters_of(modules["lora_B"]._modules[adapter])
            a, b = of_a["weight"], of_b["weight"]
            has_stray_bias = of_b.get("bias") is not None and not layer.lora_bias.get(adapter)
            if has_stray_bias or of_a.get("bias") is not None:
                raise unsupported(name, "a bias on a LoRA factor that `lora_bias` has not made")
        else:
            a = self._parameters_of(modules["lora_embedding_A"])[adapter]
            b = self._parameters_of(modules["lora_embedding_B"])[adapter]
        return Lora(a, b, False, scale)

    def _bias(self, layer: Any, base: Any, adapter: str, name: str) -> Lora:
        """Expresses `lora_bias` as a rank-1 LoRA update to a single column."""
        if self._parameters_of(base).get("bias") is None:
            raise unsupported(name, "lora_bias on a layer with no bias")
        bias = self._parameters_of(layer._modules["lora_B"]._modules[adapter])["bias"]
        device = (bias.local if isinstance(bias, Shard) else bias).device
        return Lora(_one(device), bias, False, float(layer.scaling[adapter]))


@functools.cache
def _one(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return constant(torch.ones(1, 1), device)


def _is_linear(cls: type) -> bool:
    """Whether the class's forward pass is known to be linear in its weight."""
    owner = next(c for c in cls.__mro__ if {"forward", "_conv_forward"} & vars(c).keys())
    if owner.__module__.startswith("transformers."):
        return owner.__name__.endswith("ScaledWordEmbedding") or owner.__name__ in _ALSO_LINEAR
    if owner.__module__.startswith("bitsandbytes."):
        return owner.__name__ in ("Linear4bit", "Linear8bitLt")
    return owner in (torch.nn.Linear, torch.nn.Embedding, *_CONVOLUTIONS)


def _require_linear(base: Any, name: str, what: str) -> None:
    """PEFT adds to a layer's output. That equals adding to its weight only for a linear layer."""
    if not _is_linear(type(base)):
        raise unsupported(name, f"{what} on a {type(base).__name__}, with its own forward pass")
    if base.__dict__.get("max_norm") is not None:
        raise unsupported(name, f"{what} on an embedding with max_norm")


def _is_transposed(layer: Any, base: Any, adapter: str, name: str) -> bool:
    if not isinstance(base, _CONVOLUTIONS):
        return not isinstance(base, torch.nn.Linear)
    for setting in ("groups", "stride", "padding", "dilation", "padding_mode"):
        if getattr(base, setting) != getattr(layer.lora_A[adapter], setting):
            raise unsupported(
                name, f"LoRA on a convolution with {setting}={getattr(base, setting)}"
            )
    return False


def are_zero(changes: Sequence[Change]) -> bool:
    """Whether all the changes are zero, as plain LoRA's are before its first training step."""
    return all(
        isinstance(change, Lora)
        and change.magnitude is None
        and any(not isinstance(f, Shard) and not f.any() for f in (change.b, change.a))
        for change in changes
    )


def unsupported(name: str, what: str) -> Error:
    return Error(
        f"{name} uses {what}, which weightsync cannot merge. It merges LoRA and DoRA, trainable "
        "tokens and modules_to_save"
    )
