"""The logic that the callbacks for transformers, TRL and Lightning share."""

import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from weightsync._checkpoints.ranks import Ranks
from weightsync._checkpoints.resumed import remember_trainers_resume
from weightsync._checkpoints.save.saving import Metrics
from weightsync._errors import Error
from weightsync._trainer.publisher import Publisher


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """Refuses a misspelt Publisher option now, rather than after training has begun."""
    try:
        inspect.signature(Publisher).bind(None, **options)
    except TypeError as error:
        raise Error(f"the options are a Publisher's, which {error}") from None
    return options


def numbers_in(logged: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the scalars among a trainer's logged values, to use as a checkpoint's metrics."""
    return {
        name: value
        for name, value in logged.items()
        if isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)
    }


def metrics_at_this_step(state: Any) -> dict[str, Any]:
    """Returns the metrics that transformers' Trainer has logged at its current step."""
    logs = (each for each in state.log_history if each.get("step") == state.global_step)
    merged = {name: value for each in logs for name, value in each.items()}
    return numbers_in({k: v for k, v in merged.items() if k not in ("step", "epoch")})


class TrainerSaves:
    """Saves a checkpoint whenever the trainer saves its own, and when training ends.

    It does nothing if the publisher has no checkpoints, or if they have an interval of their own.
    """

    def __init__(self, publisher: Publisher, step: int, releases: bool = False) -> None:
        """Collective. It must precede the publisher's first call.

        `step` is the step at which training begins. With `releases`, each save finishes and frees
        its memory before training continues.
        """
        checkpoints = publisher._saving.checkpoints

        def has_no_interval() -> bool:
            if checkpoints is None:
                return False
            remember_trainers_resume(checkpoints, step)
            return not (checkpoints.every or checkpoints.every_epochs or checkpoints.every_minutes)

        self._publisher, self._last_step, self._releases = publisher, step, releases
        self._is_on = Ranks(publisher._ranks).run_on_rank_zero(has_no_interval)

    def save(self, step: int, epoch: float | None, metrics: Metrics | None = None) -> None:
        if self._is_on and step != self._last_step:
            self._publisher.save(step, epoch=epoch, metrics=metrics)
            self._last_step = step
            if self._releases:
                self._publisher.release()


class PublishSchedule:
    """Publishes when training begins, every so many steps, and when training ends.

    It owns a Publisher from `begin` until `end` or `abandon`.
    """

    def __init__(self, every: int, wait: bool, options: dict[str, Any]) -> None:
        if type(every) is not int or every < 1:
            raise Error(f"every must be a whole number of steps from 1, not {every!r}")
        self._every, self._waits, self._options = every, wait, checked_options(options)
        self._publisher: Publisher | None = None
        self._last_step = 0

    def begin(self, model: torch.nn.Module, step: int, epoch: float | None) -> None:
        self.abandon()
        self._publisher = Publisher(model, **self._options)
        self._saves = TrainerSaves(self._publisher, step)
        self._publish(step, epoch)

    def on_step(self, step: int, epoch: float | None) -> None:
        if step // self._every > self._last_step // self._every:
            self._publish(step, epoch)

    def on_trainer_save(self, step: int, epoch: float | None, metrics: Metrics | None) -> None:
        if self._publisher is not None:
            self._saves.save(step, epoch, metrics)

    def end(
        self, step: int, epoch: float | None, metrics: Metrics | None, has_changed: bool = False
    ) -> None:
        """`has_changed` means that the weights are not those of `step`, but e.g. the best ones."""
        if self._publisher is None:
            return
        with self._publisher:
            if has_changed or step != self._last_step:
                self._publish(step, epoch)
            if not has_changed:
                self._saves.save(step, epoch, metrics)
        self._publisher = None

    def abandon(self) -> None:
        """Closes the publisher without a collective, as the other ranks may never call this."""
        if self._publisher is not None:
            self._publisher._abandon()
        self._publisher = None

    def _publish(self, step: int, epoch: float | None) -> None:
        assert self._publisher is not None
        update, self._last_step = self._publisher.publish(step, epoch=epoch), step
        if self._waits:
            update.wait("serving")
