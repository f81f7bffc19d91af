"""Builds the model that a config describes, with a checkpoint's tensors and perhaps an adapter."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from weightsync import _native
from weightsync._checkpoints.exports import place_part
from weightsync._commands.convert import selection
from weightsync._commands.convert.archives import Lazy
from weightsync._commands.convert.spill import Spill
from weightsync._errors import CheckpointError, Error
from weightsync._names import Names, Naming
from weightsync._walk import Walk

_OF_AN_ADAPTER = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_)")


def settings_in(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())  # which takes a byte order mark, and UTF-16
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return settings


@contextlib.contextmanager
def _built_from(path: Path) -> Iterator[None]:
    """transformers and PEFT name no file, and meet most bad values only where they use them."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = f"the value {error} is unknown" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} has a setting that cannot be used: {cause}") from error


def _without_kernels(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers would download and import those that a config names."""
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not re.search("(attn|experts)_implementation", key)
    }


def empty_model(folder: Path) -> Any:
    import transformers

    settings = settings_in(folder / "config.json")
    if "quantization_config" in settings:
        raise CheckpointError(f"{folder} is quantised. Name the model that it was made from")
    kind = str(settings.get("model_type"))
    if kind not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"transformers has no model of the type {kind}, which {folder / 'config.json'} names, "
            "and no code is run from a folder"
        )
    with _built_from(folder / "config.json"):
        config = transformers.CONFIG_MAPPING[kind].from_dict(_without_kernels(settings))
        cls = getattr(transformers, (config.architectures or [""])[0], None)
        with torch.device("meta"):
            model = cls(config) if cls else transformers.AutoModelForCausalLM.from_config(config)
    if (generation := folder / "generation_config.json").exists():
        with _built_from(generation):
            model.generation_config = transformers.GenerationConfig.from_dict(
                settings_in(generation)
            )
    return model


def _put(model: Any, name: str, tensor: torch.Tensor) -> None:
    path, _, last = name.rpartition(".")
    owner = model.get_submodule(path)
    (owner._parameters if last in owner._parameters else owner._buffers)[last] = tensor


def split_off_adapter(tensors: dict[str, Lazy]) -> tuple[dict[str, Lazy], dict[str, Lazy]]:
    """Of a PEFT model's state dict: its base under the base's own names, and the rest."""
    adapter = {name: each for name, each in tensors.items() if _OF_AN_ADAPTER.search(name)}
    segments = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
    base = (name for name in tensors if name not in adapter)
    return {segments.sub("", name) if adapter else name: tensors[name] for name in base}, adapter


class Filler:
    """A checkpoint may have the names and layouts in memory, or those on disk."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._walk = Walk(model)
        self._names: Names = Naming((), (), ()).anew(self._walk)
        self._used: set[str] = set()

    def known_names(self) -> set[str]:
        own = [entry[0] for entry in self._walk.entries]
        return {*own, *(each for name in own for each in self._names.stored_names(name))}

    def _find(self, name: str, tensors: dict[str, Lazy]) -> str | None:
        bare = name.removeprefix(f"{self._model.base_model_prefix}.")
        found = next((each for each in (name, bare) if each in tensors), None)
        self._used.add(found or "")
        return found

    def _read(self, name: str, tensors: dict[str, Lazy], spill: Spill, shape: Any) -> Any:
        """None, if the checkpoint lacks it."""
        moves = self._names.moves.get(name)
        parts = [self._find(move.name, tensors) for move in moves or ()]
        if moves and all(
            p and tensors[p].shape == m.shape for p, m in zip(parts, moves, strict=True)
        ):
            whole = spill.empty(shape, tensors[str(parts[0])].dtype)
            for move, part in zip(moves, parts, strict=True):
                place_part(whole, move, read(str(part), tensors).contiguous())
            return whole
        found = self._find(self._names.renamed.get(name, name), tensors) or self._find(
            name, tensors
        )
        if found is None:
            return None
        value = read(found, tensors)
        is_resized = value.shape[1:] == shape[1:] and shape[:1] == (self._vocabulary(),)
        if value.shape != shape and not is_resized:
            raise CheckpointError(
                f"{found} is {list(value.shape)}, where the config gives {list(shape)}"
            )
        return spill.empty(value.shape, value.dtype).copy_(value)

    def _vocabulary(self) -> int | None:
        return getattr(self._model.config.get_text_config(), "vocab_size", None)

    def fill(self, tensors: dict[str, Lazy], spill: Spill) -> None:
        tied: dict[int, list[Any]] = {}
        for entry in self._walk.entries:
            tied.setdefault(id(entry[1]), []).append(entry)
        for done, entries in enumerate(tied.values(), 1):
            old = entries[0][1]
            values = [self._read(name, tensors, spill, old.shape) for name, *_ in entries]
            first = next((value for value in values if value is not None), None)
            if first is None:
                raise CheckpointError(f"it lacks {entries[0][0]}, which the config calls for")
            made: dict[int, torch.Tensor] = {}
            for (name, *_), value in zip(entries, values, strict=True):
                if value is None or value is first or torch.equal(value, first):
                    value = first
                is_parameter = isinstance(old, torch.nn.Parameter)
                own = torch.nn.Parameter(value, requires_grad=False) if is_parameter else value
                _put(self._model, name, made.setdefault(id(value), own))
            spill.advance("reading", done / len(tied))
        self._follow_vocabulary()
        ignored = [*(self._model._keys_to_ignore_on_load_unexpected or ()), r"\.inv_freq$"]
        ignored += [r"\.position_ids$", r"\.attn\.(masked_)?bias$"]  # which older releases stored
        for name in sorted(tensors.keys() - self._used):
            if not any(re.search(pattern, name) for pattern in ignored):
                raise CheckpointError(
                    f"it has {name}, for which the config has no place. Without --config, all "
                    "tensors are kept as they are"
                )

    def _follow_vocabulary(self) -> None:
        for module in self._model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.num_embeddings = module.weight.shape[0]
            elif isinstance(module, torch.nn.Linear):
                module.out_features = module.weight.shape[0]


def read(name: str, tensors: dict[str, Lazy]) -> torch.Tensor:
    try:
        return tensors[name].read()
    except Error as error:
        raise CheckpointError(f"{name}: {error}") from None


def with_adapter(model: Any, folder: Path, in_source: dict[str, Lazy]) -> Any:
    """Its weights are the checkpoint's, if that has any, and else the folder's."""
    import peft

    if not in_source:
        file = folder / "adapter_model.safetensors"
        if not file.exists():
            raise CheckpointError(f"{folder} has no {file.name}")
        _grow_vocabulary(model, _native.map_file(os.fsencode(file)))
    with _built_from(path := folder / "adapter_config.json"):
        config = peft.PeftConfig.from_peft_type(**settings_in(path))
        if in_source:
            config.init_lora_weights = True  # PiSSA and its like have already shifted that base
        wrapped = peft.PeftModel(model, config)
    if in_source:
        state = {f"base_model.model.{name}": read(name, in_source) for name in in_source}
        loaded = wrapped.load_state_dict(state, strict=False)
    else:
        loaded = wrapped.load_adapter(str(folder), "default", torch_device="cpu")
    missing = [name for name in loaded.missing_keys if ".default" in name]
    for names, fault in ((loaded.unexpected_keys, "has no place for"), (missing, "calls for")):
        if names:
            raise CheckpointError(f"the adapter does not fit: its config {fault} {names[0]}")
    return wrapped


def _grow_vocabulary(model: Any, found: list[Any]) -> None:
    embeddings = model.get_input_embeddings()
    own = next(name for name, module in model.named_modules() if module is embeddings)
    for (names, shape, *_), *_ in found:
        name = names[0].removeprefix("base_model.model.").replace(".base_layer.", ".")
        if name == f"{own}.weight" and shape[0] != embeddings.weight.shape[0]:
            model.resize_token_embeddings(shape[0], mean_resizing=False)


def model_from(
    tensors: dict[str, Lazy], config: Path, key: str | None, adapter: Path | None, spill: Spill
) -> Any:
    model = empty_model(config)
    filler = Filler(model)
    base, in_source = split_off_adapter(selection.under(key or "", tensors))
    key = selection.key_for(filler.known_names(), base)
    in_source = {n.removeprefix(key): t for n, t in in_source.items() if n.startswith(key)}
    if in_source and adapter is None:
        raise CheckpointError(
            f"it has an adapter's {next(iter(in_source))}, and a name does not tell its scale. "
            "Give as --adapter the folder with its adapter_config.json"
        )
    filler.fill(selection.under(key, base), spill)
    return model if adapter is None else with_adapter(model, adapter, in_source)
