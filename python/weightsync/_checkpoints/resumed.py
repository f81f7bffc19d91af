"""Remembers where this process has resumed from, so that saves there continue the same run."""

import itertools
from pathlib import Path
from typing import Any

from weightsync._checkpoints.options import Checkpoints, listed, local_folder
from weightsync._checkpoints.sources import checkpoints_in
from weightsync._native import Resumed
from weightsync._remote.locations import location_of

_BY_LOCATION: dict[str, Resumed] = {}
_NUMBERS = itertools.count(1)


def remember(location: str | Path, metadata: dict[str, Any]) -> None:
    restarts = metadata.get("most_restarts", metadata["restarts"])
    _BY_LOCATION[location_of(location)] = Resumed(
        metadata["run"],
        metadata["step"],
        metadata["epoch"],
        restarts,
        next(_NUMBERS),
        "url" in metadata,
        metadata["restarts"],
    )


def forget(locations: list[str]) -> None:
    for location in locations:
        _BY_LOCATION.pop(location, None)


def last_for(checkpoints: Checkpoints, folder: Path) -> Resumed | None:
    """Returns the latest resume from `folder` or from one of its upload destinations."""
    uploads = (_BY_LOCATION.get(location_of(each)) for each in listed(checkpoints.upload))
    found = [Resumed(each) for each in uploads if each]
    for copy in found:
        copy.is_from_upload = True
    if own := _BY_LOCATION.get(location_of(folder)):
        found.append(own)
    return max(found, key=lambda each: each.number, default=None)


def remember_trainers_resume(
    checkpoints: Checkpoints, step: int, at_any_step: bool = False
) -> None:
    """Records that a trainer has resumed at `step` from checkpoint files of its own.

    Later saves then continue the run that saved that step. `at_any_step` is for a trainer that
    restarts by itself, and saves at other steps than the publisher. It continues the folder's
    newest run.
    """
    folder = local_folder(checkpoints)
    saved = [each for _, each in checkpoints_in(folder) if "step" in each]
    all_metadata = [each for each in saved if each["step"] == step]
    if at_any_step and saved:
        all_metadata = [saved[-1] | {"step": min(step, saved[-1]["step"]), "epoch": None}]
    if step == 0:
        forget([location_of(each) for each in (folder, *listed(checkpoints.upload))])
    elif all_metadata:
        remember(folder, all_metadata[-1])
