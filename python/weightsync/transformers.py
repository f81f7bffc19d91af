"""For transformers' Trainer, and the trainers that are built on it."""

from typing import Any

from transformers import TrainerCallback

from weightsync._trainer.callbacks import Pacer, metrics_at_this_step

__all__ = ["PublishCallback"]


class PublishCallback(TrainerCallback):  # type: ignore[misc]
    """Publishes as training begins, after `every` optimizer steps, and as it ends.

    With `wait`, training goes on only once the engines serve. Other options are a Publisher's.
    With `checkpoints` that have no cadence, it saves when the trainer does, and as it ends.
    """

    def __init__(self, *, every: int = 1, wait: bool = False, **options: Any) -> None:
        self._pacer = Pacer(every, wait, options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._pacer.begin(given["model"], state.global_step, state.epoch or 0)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._pacer.reach(state.global_step, state.epoch)

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._pacer.trainer_saves(state.global_step, state.epoch, metrics_at_this_step(state))

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        has_changed = args.load_best_model_at_end and state.best_model_checkpoint is not None
        self._pacer.end(state.global_step, state.epoch, metrics_at_this_step(state), has_changed)
