"""Checks that no adapter in an engine would be added to weights that are merged already."""

from collections.abc import Sequence

import torch

from weightsync._errors import Error
from weightsync._model import fingerprints
from weightsync._model.hf_layout.names import Naming
from weightsync._model.peft.adapters import Change, are_zero
from weightsync._model.walk import Entry, Walk
from weightsync._native import Fingerprint

_OPTIONS = fingerprints.FingerprintOptions(
    is_engine=True, reads_requires_grad=False, follows_active_adapter=True
)


class IdleAdapterCheck:
    """Any thread may call it.

    A request may disable an adapter for just the time that a walk takes to pass it. So the adapters
    that a walk has found are kept only if the engine was paused.
    """

    def __init__(self, model: object, naming: Naming, adapter: str | None) -> None:
        """`adapter` is the one whose `modules_to_save` have the slots, if the model has several."""
        self._model, self._naming, self._adapter = model, naming, adapter
        self._known: tuple[Fingerprint, list[tuple[str, Sequence[Change]]]] | None = None

    def __call__(self, is_paused: bool) -> None:
        known = self._known
        if known is None or not known[0].is_unchanged(self._model):
            fingerprint = fingerprints.fingerprint_of(self._model, _OPTIONS)
            entries = Walk(self._model, None, self._naming).entries
            if is_paused and self._adapter is not None:
                self._require_slots_in_use(entries)
            known = fingerprint, [(name, changes) for name, _, _, changes in entries if changes]
            self._known = known if is_paused else None
        for name, changes in known[1]:
            if not are_zero(changes):
                raise Error(
                    f"{name} has an active LoRA adapter in the engine, which would be added to "
                    "weights that are merged already. Serve the base model, or publish with "
                    "merge=False"
                )

    def _require_slots_in_use(self, in_use: list[Entry]) -> None:
        written = {
            each[0]: each[1] for each in Walk(self._model, self._adapter, self._naming).entries
        }
        for name, value, _, _ in in_use:
            if isinstance(value, torch.nn.Parameter) and written.get(name) is not value:
                raise Error(
                    f"the engine takes merged weights into {name} of its adapter "
                    f"{self._adapter!r}, but computes with another copy of that module. Make that "
                    "adapter the active one, or create the Receiver again"
                )
