"""Where this process has resumed from. A publisher that saves there goes on with that run."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

from weightsync._checkpoints.options import Checkpoints, listed, local_folder
from weightsync._checkpoints.sources import checkpoints_in
from weightsync._checkpoints.upload.remote import location_of


class Resumed(NamedTuple):
    """As in trainer_side/checkpoint/training_run.h."""

    run: str
    step: int
    epoch: float | None
    restarts: int
    number: int
    is_from_upload: bool
    own_restarts: int


_BY_LOCATION: dict[str, Resumed] = {}
_NUMBERS = itertools.count(1)


def remember(location: str | Path, record: dict[str, Any]) -> None:
    restarts = record.get("most_restarts", record["restarts"])
    _BY_LOCATION[location_of(location)] = Resumed(
        record["run"],
        record["step"],
        record["epoch"],
        restarts,
        next(_NUMBERS),
        "url" in record,
        record["restarts"],
    )


def forget(locations: list[str]) -> None:
    for location in locations:
        _BY_LOCATION.pop(location, None)


def last_for(checkpoints: Checkpoints, folder: Path) -> Resumed | None:
    """The last resume from their folder, or from a place that they are uploaded to."""
    uploads = (_BY_LOCATION.get(location_of(each)) for each in listed(checkpoints.upload))
    found = [each._replace(is_from_upload=True) for each in uploads if each]
    if own := _BY_LOCATION.get(location_of(folder)):
        found.append(own)
    return max(found, key=lambda each: each.number, default=None)


def remember_trainers_resume(checkpoints: Checkpoints, step: int) -> None:
    """A trainer that has resumed from its own files goes on with the run that saved that step."""
    folder = local_folder(checkpoints)
    records = [record for _, record in checkpoints_in(folder) if record.get("step") == step]
    if step == 0:
        forget([location_of(each) for each in (folder, *listed(checkpoints.upload))])
    elif records:
        remember(folder, records[-1])
