"""For Lightning's Trainer."""

import importlib.util
from typing import Any

from weightsync._pacing import Pacer

if importlib.util.find_spec("lightning") is not None:
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

__all__ = ["PublishCallback"]


class PublishCallback(Callback):  # type: ignore[misc]
    """Publishes as training begins, after `every` optimizer steps, and as it ends.

    With `wait`, training goes on only once the engines serve. Other options are a Publisher's.
    """

    def __init__(self, *, every: int = 1, wait: bool = False, **options: Any) -> None:
        self._pacer = Pacer(every, wait, options)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._pacer.begin(trainer.model, trainer.global_step)

    def on_train_batch_end(self, trainer: Any, *arguments: Any) -> None:
        self._pacer.reach(trainer.global_step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._pacer.end(trainer.global_step)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._pacer.abandon()
