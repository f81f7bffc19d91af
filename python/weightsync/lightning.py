"""A callback that publishes from Lightning's Trainer."""

import importlib.util
from typing import Any

from weightsync._trainer.callbacks import PublishSchedule, numbers_in

if importlib.util.find_spec("lightning") is not None:
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

__all__ = ["PublishCallback"]


def _epochs_done(trainer: Any) -> int:
    return int(trainer.current_epoch + trainer.is_last_batch)


class PublishCallback(Callback):  # type: ignore[misc]
    """Publishes when training begins, after `every` optimizer steps, and when training ends.

    With `wait`, training continues only once the engines serve the version. Other options go to the
    Publisher. If `checkpoints` sets no interval, a checkpoint is saved whenever the trainer saves
    its own, and when training ends.
    """

    def __init__(self, *, every: int = 1, wait: bool = False, **options: Any) -> None:
        self._schedule = PublishSchedule(every, wait, options)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._schedule.begin(trainer.model, trainer.global_step, trainer.current_epoch)

    def on_train_batch_end(self, trainer: Any, *arguments: Any) -> None:
        self._schedule.on_step(trainer.global_step, _epochs_done(trainer))

    def on_save_checkpoint(self, trainer: Any, *arguments: Any) -> None:
        metrics = numbers_in(trainer.callback_metrics)
        self._schedule.on_trainer_save(trainer.global_step, _epochs_done(trainer), metrics)

    def on_train_batch_start(self, trainer: Any, *arguments: Any) -> None:
        # Lightning calls no callback for a checkpoint that has only weights.
        for each in trainer.checkpoint_callbacks:
            if getattr(each, "_last_global_step_saved", 0) == trainer.global_step > 0:
                self.on_save_checkpoint(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        metrics = numbers_in(trainer.callback_metrics)
        self._schedule.end(trainer.global_step, trainer.current_epoch, metrics)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._schedule.abandon()
