"""For transformers' Trainer, and the trainers that are built on it."""

from typing import Any

from transformers import TrainerCallback

from weightsync._pacing import Pacer

__all__ = ["PublishCallback"]


class PublishCallback(TrainerCallback):  # type: ignore[misc]
    """Publishes as training begins, after `every` optimizer steps, and as it ends.

    With `wait`, training goes on only once the engines serve. Other options are a Publisher's.
    """

    def __init__(self, *, every: int = 1, wait: bool = False, **options: Any) -> None:
        self._pacer = Pacer(every, wait, options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._pacer.begin(given["model"], state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._pacer.reach(state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._pacer.end(state.global_step, has_changed=args.load_best_model_at_end)
