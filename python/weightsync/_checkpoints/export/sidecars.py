"""Makes a checkpoint's sidecars: the config, tokenizer and other files next to the weights."""

import collections
import copy
import json
import math
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from weightsync._checkpoints.export import adapter_files, draft_layers
from weightsync._checkpoints.export.loadable import require_loadable
from weightsync._checkpoints.export.whole_model import ExportNaming, is_loadable
from weightsync._checkpoints.options import Checkpoints, ConvertOptions
from weightsync._errors import CheckpointError, Error, require_utf8
from weightsync._model import fp8
from weightsync._model.describe import Description
from weightsync._model.hf_layout.names import Naming
from weightsync._model.module_kinds import is_diffusers, is_pretrained, own_class
from weightsync._model.on_meta import built_from
from weightsync._model.tensors import CASTABLE, DTYPES
from weightsync._model.walk import Walk
from weightsync._native import CopiedTensors, TensorInfo

Files = dict[str, bytes]
# The manifest, the renamed tensors and the user's wrappers, for all pipeline stages together.
SchemaParts = tuple[list[TensorInfo], dict[str, str], dict[str, str]]
DIFFUSERS_STEM = "diffusion_pytorch_model"


class SidecarSet(NamedTuple):
    """Mirrors Sidecars in trainer_side/checkpoint/hf_export.h. The binding reads it by name."""

    files: Files
    tied: Sequence[str] = ()
    adapter_names: dict[str, str] = {}  # noqa: RUF012
    is_trainable_only: bool = False
    stem: str = "model"
    extra: Collection[str] = ()
    carried: CopiedTensors = draft_layers.to_copy({})


class Sidecars:
    """Makes the config and tokenizer files for what is about to be saved.

    That takes longer than capturing a small model, so the files are cached until an input changes.
    """

    def __init__(self, checkpoints: Checkpoints | None, naming: Naming) -> None:
        self._naming = naming
        self._layout = checkpoints if isinstance(checkpoints, ConvertOptions) else None
        self._is_trainable_only = checkpoints is not None and checkpoints.export == "trainable"
        savers = (checkpoints.processor, checkpoints.tokenizer) if checkpoints else ()
        self._savers = [saver for saver in savers if saver is not None]
        self._saver_files: tuple[object, Files] = None, {}
        self._last: tuple[object, SidecarSet] | None = None
        self._whole: set[str] = set()  # names that were found to be the whole model
        self.description: Description | None = None
        """The model during a publisher's call, for `for_current_call`."""

    def for_current_call(self, schema_hash: str, get: Callable[[], SchemaParts]) -> SidecarSet:
        assert self.description is not None
        return self(self.description, schema_hash, get)

    def __call__(
        self, described: Description, schema_hash: str, get_schema: Callable[[], SchemaParts]
    ) -> SidecarSet:
        key = schema_hash, _settings_of(described)
        if self._last is None or self._last[0] != key:
            require_loadable(described)
            self._last = key, self._make(described, *get_schema())
        made = self._last[1]
        files = self._files_of_savers() | made.files
        return made._replace(files=files, is_trainable_only=self._is_trainable_only)

    def _make(
        self,
        described: Description,
        manifest: list[TensorInfo],
        renamed: dict[str, str],
        wrappers: dict[str, str],
    ) -> SidecarSet:
        model = described.names.model
        if not described.walk.merges:
            layers = adapter_files.PeftNames(described, self._naming.wrappers, wrappers)
            # An export can store tensors from outside the PEFT model, but an engine cannot load
            # them.
            names, extra = layers.stored(manifest, renamed, isinstance(self._naming, ExportNaming))
            files = saved_files(layers.config(manifest, renamed).save_pretrained)
            made = SidecarSet(files, adapter_names=names, extra=extra)
        elif is_pretrained(model):
            made = self._for_transformers(described, manifest, renamed)
        elif is_diffusers(model):
            made = SidecarSet(
                {"config.json": _config_of_diffusers(model, manifest)}, stem=DIFFUSERS_STEM
            )
        elif self._layout:
            made = SidecarSet({}, stem=self._layout.stem, extra=self._layout.extra)
        else:
            made = SidecarSet({})
        if described.walk.merges and is_loadable(model):
            made = made._replace(extra=_outside_the_model(described))
        for name, text in self._wrapper_files(wrappers).items():
            if made.files.setdefault(name, text) is not text or name in self._files_of_savers():
                raise CheckpointError(f"a wrapper's sidecar cannot be named {name}, which is taken")
        return made

    def _for_transformers(
        self, described: Description, manifest: list[TensorInfo], renamed: dict[str, str]
    ) -> SidecarSet:
        model, prefix = described.names.model, described.names.prefix
        config = copy.deepcopy(model.config)
        config.architectures = [own_class(type(model)).__name__]
        _set_dtype(config, manifest)
        method = vars(config).get("quantization_config") or {}
        method = method.get("quant_method") if isinstance(method, dict) else method.quant_method
        if method == "bitsandbytes":
            del config.quantization_config
            vars(config).pop("_pre_quantization_dtype", None)
        _set_vocabulary(config, described)
        self._require_whole(described, config, manifest)
        in_memory = collections.defaultdict(list)
        moved = ((old, move.name) for old, moves in described.names.moves.items() for move in moves)
        for old, new in (*renamed.items(), *moved):
            in_memory[new].append(old.removeprefix(prefix))
        carried = draft_layers.carry_over(
            model, config, {n for info in manifest for n in info.names}
        )
        if method in (None, "bitsandbytes") and (
            quantization := fp8.config_for(manifest + carried.tensors, in_memory)
        ):
            config.quantization_config = quantization
        tied = [renamed.get(prefix + name, name) for name in _declared_ties(model)]
        if any(set(info.names) <= set(tied) for info in manifest):
            # The head is no longer tied, and from_pretrained would replace it with the embeddings.
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            tied = []
        files = _code_of(model, config)
        files |= saved_files(config.save_pretrained)
        if model.can_generate() and model.generation_config is not None:
            files["generation_config.json"] = model.generation_config.to_json_string().encode()
        return SidecarSet(files, tied, carried=carried)

    def _require_whole(
        self, described: Description, config: Any, manifest: list[TensorInfo]
    ) -> None:
        """Checks that the pipeline stages together hold every tensor that the config calls for.

        A save may have no engine that would report a missing tensor.
        """
        stored = {name for info in manifest for name in info.names}
        may_lack_some = described.names.is_converted or described.is_a_stage(stored)
        if not may_lack_some or stored == self._whole:
            return
        whole = built_from(config, own_class(type(described.names.model)))
        whole._weight_conversions = getattr(described.names.model, "_weight_conversions", None)
        walk = Walk(whole)
        names = self._naming.build_names(walk)
        names_by_tensor = collections.defaultdict(list)
        for name, tensor, *_ in walk.entries:
            names_by_tensor[id(tensor)].append(names.stored_names(name))
        for tied in names_by_tensor.values():
            if not any(stored.issuperset(each) for each in tied):
                missing = next(name for name in tied[0] if name not in stored)
                raise CheckpointError(f"the stages leave a gap: no rank holds {missing}")
        self._whole = stored

    def _wrapper_files(self, wrappers: dict[str, str]) -> Files:
        sidecars: dict[str, dict[str, Any]] = {
            wrapper.sidecar: {} for wrapper in self._naming.wrappers if wrapper.sidecar
        }
        for layer, notes in wrappers.items():
            for sidecar, settings in json.loads(notes):
                sidecars.setdefault(sidecar, {})[layer] = settings
        return {name: f"{json.dumps(each, indent=2)}\n".encode() for name, each in sidecars.items()}

    def _files_of_savers(self) -> Files:
        key = [(repr(each), repr(getattr(each, "chat_template", None))) for each in self._savers]
        if key != self._saver_files[0]:
            made = map(_files_of, self._savers)
            self._saver_files = key, {name: text for each in made for name, text in each.items()}
        return self._saver_files[1]


def saved_files(save: Callable[[str], object]) -> Files:
    """Runs `save` on a temporary folder, and returns the files that it wrote."""
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    for name in files:
        require_utf8("the name of a file beside the weights", name, CheckpointError)
    return files


def _files_of(saver: Any) -> Files:
    try:
        return saved_files(saver.save_pretrained)
    except Error:
        raise
    except Exception as error:  # a tokenizer or a processor has exceptions of its own
        raise CheckpointError(
            f"{type(saver).__name__}.save_pretrained failed with {type(error).__name__}: {error}"
        ) from error


def _settings_of(described: Description) -> object:
    """Returns all that the files depend on, apart from the tensors' names, shapes and dtypes."""
    model = described.names.model
    if not described.merges:
        walk = described.walk
        scales = [layer.scaling[walk.adapter_name()] for layer in walk.lora_layers.values()]
        return repr(walk.configs), walk.adapter_name(), scales
    if not is_pretrained(model):
        return repr(model.config) if is_diffusers(model) else None
    configs = model.config, getattr(model, "generation_config", None)
    return [repr(vars(each)) for each in configs if each is not None], model._auto_class


def _outside_the_model(described: Description) -> set[str]:
    names = described.names
    outside = (name for name, *_ in described.walk.entries if not name.startswith(names.prefix))
    return {stored for name in outside for stored in names.stored_names(name)}


def _config_of_diffusers(model: Any, manifest: list[TensorInfo]) -> bytes:
    stored = {name: info.dtype for info in manifest for name in info.names}
    coded = (name for name, dtype in stored.items() if dtype == "F8_E4M3")
    if any(f"{name}_scale" in stored or f"{name}_scale_inv" in stored for name in coded):
        raise CheckpointError(
            "diffusers cannot load FP8 weights with scales. Give Checkpoints another dtype"
        )
    settings = json.loads(model.to_json_string())
    settings["_class_name"] = own_class(type(model)).__name__
    if (settings.get("quantization_config") or {}).get("quant_method") == "bitsandbytes":
        del settings["quantization_config"]  # the export is dense
    return f"{json.dumps(settings, indent=2, sort_keys=True)}\n".encode()


def _code_of(model: Any, config: Any) -> Files:
    """Returns the source files of a model class from outside transformers.

    This also records the class in `config`.
    """
    if model._auto_class is None:
        return {}
    from transformers.dynamic_module_utils import custom_object_save

    bare: Any = object.__new__(own_class(type(model)))
    return saved_files(lambda folder: custom_object_save(bare, folder, config=config))


def _set_vocabulary(config: Any, described: Description) -> None:
    """Corrects vocab_size, which is stale if the user has replaced the embeddings by hand."""
    text, model = config.get_text_config(), described.names.model
    try:
        inner = set(model.get_input_embeddings().modules())
    except (AttributeError, NotImplementedError):  # a pipeline stage may have no embeddings
        return
    names = [f"{prefix}weight" for prefix, each in described.walk.modules.items() if each in inner]
    rows = {entry[1].shape[0] for entry in described.walk.entries if entry[0] in names}
    size = getattr(text, "vocab_size", None)
    if len(rows) == 1 and size is not None and size not in rows:
        # Some models have more rows than their config says.
        expected = built_from(config, own_class(type(model))).get_input_embeddings().weight.shape[0]
        text.vocab_size += rows.pop() - expected


def _declared_ties(model: Any) -> list[str]:
    if hasattr(model, "all_tied_weights_keys"):
        return list(model.all_tied_weights_keys)
    ties = getattr(model.config, "tie_word_embeddings", False)
    return list(model._tied_weights_keys or ()) if ties else []


def _set_dtype(config: Any, manifest: list[TensorInfo]) -> None:
    counts: collections.Counter[str] = collections.Counter()
    for info in manifest:
        if info.dtype in CASTABLE:
            counts[info.dtype] += math.prod(info.shape)
    if counts:
        field = "torch_dtype" if "torch_dtype" in vars(config) else "dtype"
        for part in (config, *(getattr(config, key) for key in config.sub_configs)):
            if part is not None:
                setattr(part, field, DTYPES[counts.most_common(1)[0][0]])
