"""Checks that no adapter in an engine would be added to weights that are merged already."""

from collections.abc import Sequence

from weightsync._errors import Error
from weightsync._model import guard
from weightsync._model.hf_layout.names import Naming
from weightsync._model.peft.adapters import Change, are_zero
from weightsync._model.walk import Walk
from weightsync._native import Fingerprint

_OPTIONS = guard.FingerprintOptions(
    is_engine=True, reads_requires_grad=False, follows_active_adapter=True
)


class IdleAdapterCheck:
    """Any thread may call it.

    A request may disable an adapter for just the time that a walk takes to pass it. So the adapters
    that a walk has found are kept only if the engine was paused.
    """

    def __init__(self, model: object, naming: Naming) -> None:
        self._model, self._naming = model, naming
        self._known: tuple[Fingerprint, list[tuple[str, Sequence[Change]]]] | None = None

    def __call__(self, is_paused: bool) -> None:
        known = self._known
        if known is None or not known[0].is_unchanged(self._model):
            fingerprint = guard.fingerprint_of(self._model, _OPTIONS)
            entries = Walk(self._model, None, self._naming).entries
            known = fingerprint, [(name, changes) for name, _, _, changes in entries if changes]
            self._known = known if is_paused else None
        for name, changes in known[1]:
            if not are_zero(changes):
                raise Error(
                    f"{name} has an active LoRA adapter in the engine, which would be added to "
                    "weights that are merged already. Serve the base model, or publish with "
                    "merge=False"
                )
