"""For Lightning's Trainer."""

import importlib.util
from typing import Any

from weightsync._trainer.callbacks import Pacer, numbers_in

if importlib.util.find_spec("lightning") is not None:
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

__all__ = ["PublishCallback"]


def _epochs_done(trainer: Any) -> int:
    return int(trainer.current_epoch + trainer.is_last_batch)


class PublishCallback(Callback):  # type: ignore[misc]
    """Publishes as training begins, after `every` optimizer steps, and as it ends.

    With `wait`, training goes on only once the engines serve. Other options are a Publisher's.
    With `checkpoints` that have no cadence, it saves when the trainer does, and as it ends.
    """

    def __init__(self, *, every: int = 1, wait: bool = False, **options: Any) -> None:
        self._pacer = Pacer(every, wait, options)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._pacer.begin(trainer.model, trainer.global_step, trainer.current_epoch)

    def on_train_batch_end(self, trainer: Any, *arguments: Any) -> None:
        self._pacer.reach(trainer.global_step, _epochs_done(trainer))

    def on_save_checkpoint(self, trainer: Any, *arguments: Any) -> None:
        metrics = numbers_in(trainer.callback_metrics)
        self._pacer.trainer_saves(trainer.global_step, _epochs_done(trainer), metrics)

    def on_train_batch_start(self, trainer: Any, *arguments: Any) -> None:
        # Lightning calls no callback for a checkpoint that has only weights.
        for each in trainer.checkpoint_callbacks:
            if getattr(each, "_last_global_step_saved", 0) == trainer.global_step > 0:
                self.on_save_checkpoint(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        metrics = numbers_in(trainer.callback_metrics)
        self._pacer.end(trainer.global_step, trainer.current_epoch, metrics)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._pacer.abandon()
