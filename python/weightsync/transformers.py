"""A callback that publishes from transformers' Trainer, and from the trainers built on it."""

from typing import Any

from transformers import TrainerCallback

from weightsync._trainer.callbacks import PublishSchedule, metrics_at_this_step

__all__ = ["PublishCallback"]


class PublishCallback(TrainerCallback):  # type: ignore[misc]
    """Publishes when training begins, after `every` optimizer steps, and when training ends.

    With `wait`, training continues only once the engines serve the version. Other options go to the
    Publisher. If `checkpoints` sets no interval, a checkpoint is saved whenever the trainer saves
    its own, and when training ends.
    """

    def __init__(self, *, every: int = 1, wait: bool = False, **options: Any) -> None:
        self._schedule = PublishSchedule(every, wait, options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._schedule.begin(given["model"], state.global_step, state.epoch or 0)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._schedule.on_step(state.global_step, state.epoch)

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._schedule.on_trainer_save(state.global_step, state.epoch, metrics_at_this_step(state))

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        has_changed = args.load_best_model_at_end and state.best_model_checkpoint is not None
        self._schedule.end(state.global_step, state.epoch, metrics_at_this_step(state), has_changed)
