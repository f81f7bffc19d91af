"""The files that lie beside a checkpoint's weights."""

import collections
import copy
import json
import math
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

from weightsync import _adapter_files, _fp8
from weightsync._describe import Description
from weightsync._errors import CheckpointError
from weightsync._names import Naming
from weightsync._tensors import CASTABLE, DTYPES, Info
from weightsync._walk import Walk
from weightsync._wrappers import is_pretrained, own_class

Files = dict[str, bytes]


class Sidecars:
    """Makes the config and tokenizer files for what is about to be saved."""

    def __init__(self, tokenizer: Any, naming: Naming) -> None:
        self.description: Description | None = None  # of the call in progress
        self._naming = naming
        self._tokenizer = tokenizer
        self._tokenizer_state: object = None
        self._tokenizer_files: Files = {}
        self._whole: set[str] = set()  # names that were found to be the whole model

    def __call__(
        self, manifest: list[Info], renamed: dict[str, str], wrappers: dict[str, str]
    ) -> tuple[Files, list[str], dict[str, str]]:
        """As Sidecars in trainer_side/checkpoint_writer.h. The arguments are of all stages."""
        described = self.description
        assert described is not None
        tied: list[str] = []
        adapter_names: dict[str, str] = {}
        files: Files = {}
        if not described.walk.merges:
            files = saved_files(_adapter_files.config_of(described.walk))
            adapter_names = _adapter_files.stored_names(manifest, renamed, described)
        elif is_pretrained(described.names.model):
            files, tied = self._of_model(described, manifest, renamed)
        files = self._files_of_tokenizer() | files
        for name, text in self._of_wrappers(wrappers).items():
            if files.setdefault(name, text) is not text:
                raise CheckpointError(f"a wrapper's sidecar cannot be named {name}, which is taken")
        return files, tied, adapter_names

    def _of_model(
        self, described: Description, manifest: list[Info], renamed: dict[str, str]
    ) -> tuple[Files, list[str]]:
        model, prefix = described.names.model, described.names.prefix
        config = copy.deepcopy(model.config)
        config.architectures = [own_class(type(model)).__name__]
        _set_dtype(config, manifest)
        method = vars(config).get("quantization_config") or {}
        method = method.get("quant_method") if isinstance(method, dict) else method.quant_method
        if method == "bitsandbytes":
            del config.quantization_config
            vars(config).pop("_pre_quantization_dtype", None)
        self._require_whole(described, config, manifest)
        in_memory = collections.defaultdict(list)
        moved = ((old, move.name) for old, moves in described.names.moves.items() for move in moves)
        for old, new in (*renamed.items(), *moved):
            in_memory[new].append(old.removeprefix(prefix))
        if method in (None, "bitsandbytes") and (fp8 := _fp8.config_for(manifest, in_memory)):
            config.quantization_config = fp8
        if departures := described.names.departures:
            message = f"weightsync: from_pretrained will not find {departures[0]} in the checkpoint"
            warnings.warn(f"{message}, as it is renamed or skipped", RuntimeWarning, stacklevel=1)
        tied = [renamed.get(prefix + name, name) for name in _declared_ties(model)]
        if any(set(names) <= set(tied) for names, *_ in manifest):
            # The loader would put the embeddings in place of a head that has moved away from them.
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            tied = []
        files = saved_files(config)
        if model.can_generate() and model.generation_config is not None:
            files["generation_config.json"] = model.generation_config.to_json_string().encode()
        return files, tied

    def _require_whole(self, described: Description, config: Any, manifest: list[Info]) -> None:
        """With no engine to say so, only the config knows what stages should add up to."""
        stored = {name for names, *_ in manifest for name in names}
        if not described.is_a_stage(stored) or stored == self._whole:
            return
        with torch.device("meta"):
            whole = own_class(type(described.names.model))(copy.deepcopy(config))
        whole._weight_conversions = getattr(described.names.model, "_weight_conversions", None)
        walk = Walk(whole)
        names = self._naming.anew(walk)
        homes = collections.defaultdict(list)
        for name, tensor, *_ in walk.entries:
            homes[id(tensor)].append(names.stored_names(name))
        for tied in homes.values():
            if not any(stored.issuperset(each) for each in tied):
                missing = next(name for name in tied[0] if name not in stored)
                raise CheckpointError(f"the stages leave a gap: no rank holds {missing}")
        self._whole = stored

    def _of_wrappers(self, wrappers: dict[str, str]) -> Files:
        sidecars: dict[str, dict[str, Any]] = {
            wrapper.sidecar: {} for wrapper in self._naming.wrappers if wrapper.sidecar
        }
        for layer, notes in wrappers.items():
            for sidecar, settings in json.loads(notes):
                sidecars.setdefault(sidecar, {})[layer] = settings
        return {name: f"{json.dumps(each, indent=2)}\n".encode() for name, each in sidecars.items()}

    def _files_of_tokenizer(self) -> Files:
        # Saving one takes longer than capturing a small model, so it is redone only on a change.
        tokenizer = self._tokenizer
        if tokenizer is not None:
            state = (repr(tokenizer), repr(getattr(tokenizer, "chat_template", None)))
            if state != self._tokenizer_state:
                self._tokenizer_files, self._tokenizer_state = saved_files(tokenizer), state
        return self._tokenizer_files


def saved_files(saver: Any) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        saver.save_pretrained(folder)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def _declared_ties(model: Any) -> list[str]:
    if hasattr(model, "all_tied_weights_keys"):
        return list(model.all_tied_weights_keys)
    ties = getattr(model.config, "tie_word_embeddings", False)
    return list(model._tied_weights_keys or ()) if ties else []


def _set_dtype(config: Any, manifest: list[Info]) -> None:
    counts: collections.Counter[str] = collections.Counter()
    for _, shape, dtype, _ in manifest:
        if dtype in CASTABLE:
            counts[dtype] += math.prod(shape)
    if counts:
        field = "torch_dtype" if "torch_dtype" in vars(config) else "dtype"
        for part in (config, *(getattr(config, key) for key in config.sub_configs)):
            if part is not None:
                setattr(part, field, DTYPES[counts.most_common(1)[0][0]])
