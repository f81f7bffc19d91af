"""torchtitan, whose state-dict adapters are traced so that they never gather a tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from weightsync._errors import Error
from weightsync._model.frameworks.converted import Converted, Target, config_from
from weightsync._model.hf_layout.conversions import Stored, layouts_from_trace
from weightsync._model.hf_layout.tracing import Traced
from weightsync._model.tensors import BUFFER
from weightsync._model.walk import Entry, Walk


class TorchTitan(Converted):
    """A torchtitan model, or this rank's list of model parts, with its state-dict adapter.

    `config` is the transformers config, or its folder. The default is the adapter's
    `hf_assets_path`.
    """

    def __init__(self, model: Any, adapter: Any, *, config: Any = None) -> None:
        super().__init__(model)
        if not hasattr(adapter, "to_hf"):
            raise Error(f"TorchTitan needs the model's state-dict adapter, not {adapter!r}")
        if config is None and (config := getattr(adapter, "hf_assets_path", None)) is None:
            raise Error("the state-dict adapter has no hf_assets_path, so pass config=")
        self._adapter, self._target = adapter, Target(config_from(config))
        self._traced: tuple[object, dict[str, Stored]] = None, {}

    def read(self) -> tuple[Target, Sequence[Entry], Mapping[str, Stored]]:
        entries = [entry for part in self.parts for entry in Walk(part).entries]
        shapes = {name: tuple(value.shape) for name, value, *_ in entries}
        if self._traced[0] != shapes:
            self._traced = shapes, self._trace(shapes)
        forms = dict(self._traced[1])
        stored = {id(value) for name, value, *_ in entries if name in forms}
        for name, value, role, _ in entries:
            if name in forms or role == BUFFER:  # such as a router's token counts
                continue
            if id(value) not in stored or name not in self._target.shapes:
                raise Error(
                    f"{type(self._adapter).__name__} leaves out the parameter {name}, so an engine "
                    "would compute something else than the trainer"
                )
            forms[name] = name  # the adapter leaves out a tied head
        return self._target, [entry for entry in entries if entry[0] in forms], forms

    def _trace(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Stored]:
        try:
            with torch.inference_mode(False), torch.no_grad():
                saved = self._adapter.to_hf({n: Traced.of(n, shape) for n, shape in shapes.items()})
            used = {part.source for tensor in saved.values() for part in tensor.parts}
            return layouts_from_trace(saved, {n: shapes[n] for n in shapes if n in used})
        except Exception as error:  # an adapter may raise anything
            raise Error(
                f"weightsync cannot follow {type(self._adapter).__name__}.to_hf: {error}"
            ) from error
