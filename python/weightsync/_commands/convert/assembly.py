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
from weightsync._checkpoints.export import draft_layers
from weightsync._checkpoints.pickled import selection
from weightsync._checkpoints.pickled.archives import LazyTensor
from weightsync._checkpoints.resume.exports import place_part
from weightsync._checkpoints.resume.matching import NameMatcher
from weightsync._commands.convert.spill import Spill
from weightsync._errors import CheckpointError, Error
from weightsync._model.hf_layout.load_rules import ignored_by
from weightsync._model.hf_layout.names import Naming
from weightsync._model.walk import Walk

_OF_AN_ADAPTER = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_)")


def settings_in(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())  # from bytes, it accepts a BOM and UTF-16
    except FileNotFoundError:
        raise CheckpointError(f"{path} does not exist") from None
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    if not isinstance(settings, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return settings


@contextlib.contextmanager
def _built_from(path: Path) -> Iterator[None]:
    """Blames errors on the file `path`.

    transformers and PEFT name no file in their errors, and notice most bad values only on use.
    """
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = f"the value {error} is unknown" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} has a setting that cannot be used: {cause}") from error


def _without_kernels(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops the settings that name kernels, which transformers would download and import."""
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not re.search("(attn|experts)_implementation", key)
    }


def _auto_class(config: Any) -> Any:
    """Picks a class for a config that names none that the installed transformers has."""
    import transformers

    if (
        config.is_encoder_decoder
        and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    ):
        return transformers.AutoModelForSeq2SeqLM
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel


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
            model = cls(config) if cls else _auto_class(config).from_config(config)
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


def split_off_adapter(
    tensors: dict[str, LazyTensor],
) -> tuple[dict[str, LazyTensor], dict[str, LazyTensor]]:
    """Splits a PEFT state dict into the base, under its original names, and the adapter."""
    adapter = {name: each for name, each in tensors.items() if _OF_AN_ADAPTER.search(name)}
    segments = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
    base = (name for name in tensors if name not in adapter)
    return {segments.sub("", name) if adapter else name: tensors[name] for name in base}, adapter


def known_names(model: Any) -> set[str]:
    """Returns the names of the model's tensors, both in memory and in a checkpoint."""
    walk = Walk(model)
    names, own = Naming((), (), ()).build_names(walk), [entry[0] for entry in walk.entries]
    return {*own, *(each for name in own for each in names.stored_names(name))}


class MetaLoader:
    """Puts a checkpoint's tensors into a model that was built on the meta device."""

    def __init__(self, model: Any, tensors: dict[str, LazyTensor]) -> None:
        self._model, self._tensors = model, tensors
        self._walk = Walk(model)
        self._matching = NameMatcher(self._walk, {name: t.shape for name, t in tensors.items()})

    def _read(self, name: str, spill: Spill, shape: Any) -> Any:
        """Reads the model's tensor `name` into `spill`. Returns None if the checkpoint lacks it."""
        tensors, found = self._tensors, self._matching.source_of(name)
        if found is None:
            return None
        if isinstance(found, list):
            whole = spill.empty(shape, tensors[found[0].name].dtype)
            for move in found:
                place_part(whole, move, read(move.name, tensors).contiguous())
            return whole
        value = read(found, tensors)
        is_resized = value.shape[1:] == shape[1:] and shape[:1] == (self._vocabulary(),)
        if value.shape != shape and not is_resized:
            raise CheckpointError(
                f"{found} is {list(value.shape)}, where the config gives {list(shape)}"
            )
        return spill.empty(value.shape, value.dtype).copy_(value)

    def _vocabulary(self) -> int | None:
        return getattr(self._model.config.get_text_config(), "vocab_size", None)

    def fill(self, spill: Spill, base: "MetaLoader | None" = None) -> None:
        """`base` gives the tensors that this checkpoint lacks."""
        advice = (
            ", and so does --base" if base else ". If that was frozen, give its model as --base"
        )
        tied: dict[int, list[Any]] = {}
        for entry in self._walk.entries:
            tied.setdefault(id(entry[1]), []).append(entry)
        for done, entries in enumerate(tied.values(), 1):
            old = entries[0][1]
            values = [self._read(name, spill, old.shape) for name, *_ in entries]
            if base and all(value is None for value in values):
                values = [base._read(name, spill, old.shape) for name, *_ in entries]
            first = next((value for value in values if value is not None), None)
            if first is None:
                raise CheckpointError(
                    f"it lacks {entries[0][0]}, which the config calls for{advice}"
                )
            made: dict[int, torch.Tensor] = {}
            for (name, *_), value in zip(entries, values, strict=True):
                if value is None or value is first or torch.equal(value, first):
                    value = first
                is_parameter = isinstance(old, torch.nn.Parameter)
                own = torch.nn.Parameter(value, requires_grad=False) if is_parameter else value
                _put(self._model, name, made.setdefault(id(value), own))
            spill.advance("reading", done / len(tied))
        self._follow_vocabulary()
        unused = self._tensors.keys() - self._matching.used
        if draft := sorted(
            unused.intersection(draft_layers.names_among(self._tensors, self._model))
        ):
            draft_layers.provide(self._model, {name: self._copy(name, spill) for name in draft})
            self._matching.used.update(draft)

    def _copy(self, name: str, spill: Spill) -> torch.Tensor:
        value = read(name, self._tensors)
        return spill.empty(value.shape, value.dtype).copy_(value)

    def unexpected(self) -> list[str]:
        """After `fill`, lists the tensors that the model neither uses nor declares as ignored."""
        ignored = [*ignored_by(self._model), r"\.inv_freq$", r"\.position_ids$"]
        ignored += [r"\.attn\.(masked_)?bias$"]  # older transformers releases stored these
        unused = sorted(self._tensors.keys() - self._matching.used)
        return [name for name in unused if not any(re.search(each, name) for each in ignored)]

    def _follow_vocabulary(self) -> None:
        for module in self._model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.num_embeddings = module.weight.shape[0]
            elif isinstance(module, torch.nn.Linear):
                module.out_features = module.weight.shape[0]


def read(name: str, tensors: dict[str, LazyTensor]) -> torch.Tensor:
    try:
        return tensors[name].read()
    except Error as error:
        raise CheckpointError(f"{name}: {error}") from None


def with_adapter(model: Any, folder: Path, in_source: dict[str, LazyTensor]) -> Any:
    """Adds the adapter in `folder`, with the weights `in_source` if the checkpoint has any."""
    import peft

    if not folder.is_dir():
        raise CheckpointError(f"the adapter {folder} is not a folder")
    if not in_source:
        file = folder / "adapter_model.safetensors"
        if not file.exists():
            raise CheckpointError(f"{folder} has no {file.name}")
        _grow_vocabulary(model, _native.map_file(os.fsencode(file)))
    with _built_from(path := folder / "adapter_config.json"):
        config = peft.PeftConfig.from_peft_type(**settings_in(path))
        if in_source:
            # Initialisations such as PiSSA change the base, and this base has already been changed.
            config.init_lora_weights = True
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
    for info, *_ in found:
        name = info.name.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if name == f"{own}.weight" and info.shape[0] != embeddings.weight.shape[0]:
            model.resize_token_embeddings(info.shape[0], mean_resizing=False)


def model_from(
    tensors: dict[str, LazyTensor],
    config: Path,
    is_own_config: bool,
    key: str | None,
    adapter: Path | None,
    spill: Spill,
    frozen: dict[str, LazyTensor] | None = None,
) -> Any:
    """Builds and fills the model that the folder `config` describes.

    If that is the checkpoint's own config, unexpected tensors are skipped, as in from_pretrained.
    `frozen` is the base model of a checkpoint that has only the trained tensors.
    """
    model = empty_model(config)
    # If the checkpoint has no draft layers, the export looks for them in this folder.
    model.config.name_or_path = str(config)
    base, in_source = split_off_adapter(selection.under(key or "", tensors))
    adapted = (f"{_OF_AN_ADAPTER.split(name)[0]}.weight" for name in in_source)
    key = selection.key_for(known_names(model), {*base, *adapted})
    in_source = {n.removeprefix(key): t for n, t in in_source.items() if n.startswith(key)}
    if in_source and adapter is None:
        raise CheckpointError(
            f"it has an adapter's {next(iter(in_source))}, and a name does not tell its scale. "
            "Give as --adapter the folder with its adapter_config.json"
        )
    has_only_an_adapter = frozen and in_source and not any(n.startswith(key) for n in base)
    filler = MetaLoader(model, {} if has_only_an_adapter else selection.under(key, base))
    filler.fill(spill, MetaLoader(model, frozen) if frozen else None)
    if (frozen or not is_own_config) and (unexpected := filler.unexpected()):
        advice = "" if adapter or frozen else ". Without --config, all tensors are kept as they are"
        raise CheckpointError(f"it has {unexpected[0]}, for which the config has no place{advice}")
    return model if adapter is None else with_adapter(model, adapter, in_source)
