"""What the frameworks share whose tensors are published as those of a transformers model."""

import abc
import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from weightsync._errors import Error, Mismatch
from weightsync._model.hf_layout.conversions import Move, Stored
from weightsync._model.hf_layout.names import Naming
from weightsync._model.on_meta import built_from
from weightsync._model.precision import kept_in_fp32
from weightsync._model.walk import Entry, StoredLayout, Walk


def config_from(given: Any) -> Any:
    """Takes a transformers config, or the folder or Hub name of one. It runs no code from there."""
    import transformers

    if isinstance(given, str | os.PathLike):
        try:
            given = transformers.AutoConfig.from_pretrained(given, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise Error(f"cannot read the config in {os.fspath(given)}: {error}") from error
    if type(given) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise Error(
            "config must be transformers' config of a causal language model, or its folder, not "
            f"a {type(given).__name__}"
        )
    config = copy.deepcopy(given)
    vars(config).pop("quantization_config", None)  # the trainer's weights are dense
    return config


class Target:
    """The transformers model that the trainer's tensors must add up to, on the meta device."""

    def __init__(self, config: Any) -> None:
        import transformers

        model = built_from(config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
        if config.name_or_path and Path(config.name_or_path, "generation_config.json").is_file():
            generation = transformers.GenerationConfig.from_pretrained(config.name_or_path)
            model.generation_config = generation
        walk, naming = Walk(model), Naming((), (), ())
        names = naming.build_names(walk)
        self.config, self.modules = model.config, walk.modules
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of each tensor of its checkpoint."""
        for name, value, *_ in walk.entries:
            self.shapes |= {move.name: move.shape for move in names.moves.get(name, ())}
            if name not in names.moves:
                self.shapes[names.stored_names(name)[0]] = tuple(value.shape)
        in_fp32 = kept_in_fp32(model, (name for name, *_ in walk.entries))["BF16"]
        self.linears = list(names.stored_linears(walk, naming, set(in_fp32)))

    def shape_of(self, name: str, source: str) -> tuple[int, ...]:
        if name not in self.shapes:
            raise Mismatch(
                f"{source} would become {name}, which transformers' {self.config.model_type} "
                "model of this config does not have"
            )
        return self.shapes[name]


class Converted(abc.ABC):
    """A framework's model. `parts` are this rank's modules, one for each of its pipeline stages."""

    def __init__(self, model: Any) -> None:
        self.parts: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
        if not self.parts or not all(isinstance(each, torch.nn.Module) for each in self.parts):
            raise Error(f"{type(self).__name__} takes a module, or a list of modules")

    @abc.abstractmethod
    def read(self) -> tuple[Target, Sequence[Entry], Mapping[str, Stored]]:
        """Returns this rank's tensors, and how each is stored, by its name in the entries."""

    def fill(self, walk: Walk) -> None:
        """Fills an empty walk. A tensor that keeps its layout is listed under its stored name."""
        target, entries, forms = self.read()
        moves: dict[str, list[Move]] = {}
        for name, value, role, changes in entries:
            form = forms[name]
            shapes = {form: value.shape} if isinstance(form, str) else {m[0]: m[1] for m in form}
            for stored, shape in shapes.items():
                if (expected := target.shape_of(stored, name)) != tuple(shape):
                    raise Mismatch(
                        f"{name} makes {stored} {list(shape)}, where the config gives "
                        f"{list(expected)}"
                    )
            if not isinstance(form, str):
                moves[name] = form
            walk.entries.append((form if isinstance(form, str) else name, value, role, changes))
        walk.modules, walk.stored = target.modules, StoredLayout(moves, target.linears)
