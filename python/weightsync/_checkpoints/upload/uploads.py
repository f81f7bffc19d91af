"""Has checkpoints uploaded in turn. The core calls it, as Uploads in training_run.h."""

import contextlib
import json
import os
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from weightsync import _native
from weightsync._checkpoints.options import Checkpoints, Folder, listed
from weightsync._checkpoints.upload import remote
from weightsync._checkpoints.upload.uploader import Job
from weightsync._errors import CheckpointError, Error

PAUSES = (1, 2, 4, 8, 16)  # seconds before each further try
_SLOWEST_LINK = 1e6  # bytes a second
_LONGEST_STALL = 600
_LONGEST_CHECK = 30


class _Upload(NamedTuple):
    checkpoint: Path
    marks: list[Path]  # the files that say, also after a crash, that it has yet to arrive


def _job_for(place: Folder, checkpoints: Checkpoints, folder: Path) -> Job:
    job = remote.job_for(place)
    if job["url"] == remote.location_of(folder):
        raise Error(f"upload names the checkpoints' own folder, {folder}")
    if job["is_object_store"]:
        # A store that does not answer now may do so by the first save.
        outcome = remote.run("check_bucket", job, _LONGEST_CHECK)
        if outcome.is_refusal:
            raise CheckpointError(f"cannot upload to {job['shown']}: {outcome.failure}")
    return job | {"overwrite": checkpoints.overwrite, "metric": checkpoints.metric}


def _is_whole(checkpoint: Path) -> bool:
    try:
        damage = json.loads(_native.damage_in(os.fsencode(checkpoint), 0, 1))
    except Error:
        return False
    return not any(is_vital for _, is_vital in damage)


def _patience_for(checkpoint: Path) -> float:
    size = 0
    with contextlib.suppress(OSError):  # it is being replaced
        size = sum(file.stat().st_size for file in checkpoint.rglob("*") if file.is_file())
    return _LONGEST_STALL + size / _SLOWEST_LINK


class Uploads:
    def __init__(self, checkpoints: Checkpoints, folder: Path) -> None:
        self._jobs = [_job_for(each, checkpoints, folder) for each in listed(checkpoints.upload)]
        if model := checkpoints.mlflow:
            remote.require_library("mlflow", "mlflow")
            job = {"kind": "to_mlflow", "shown": f"the MLflow model {model}", "model": model}
            self._jobs.append(job | {"run": None, "uris": ()})
        self._changed = threading.Condition()
        self._queue: list[_Upload] = []  # the first is under way
        self._failed: list[_Upload] = []  # which get another turn behind the next checkpoint
        self._failure: str | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="weightsync-upload", daemon=True)

    def prepare(self) -> None:
        """On the trainer's thread, before a save."""
        if self._thread.ident is None:
            self._thread.start()
        if self._jobs[-1]["kind"] == "to_mlflow" and (mlflow := sys.modules.get("mlflow")):
            self._jobs[-1]["uris"] = mlflow.get_tracking_uri(), mlflow.get_registry_uri()
            if active := mlflow.active_run():  # which only this thread sees
                self._jobs[-1]["run"] = active.info.run_id

    def add(self, path: bytes, mark: bytes) -> None:
        if self._thread.ident is None:  # a publisher that closes with no call
            self.prepare()
        with self._changed:
            for new in (_Upload(Path(os.fsdecode(path)), [Path(os.fsdecode(mark))]), *self._failed):
                same = (each for each in self._queue[1:] if each.checkpoint == new.checkpoint)
                if waiting := next(same, None):
                    waiting.marks.extend(new.marks)
                else:
                    self._queue.append(new)
            self._failed.clear()
            self._changed.notify_all()

    def check(self) -> None:
        with self._changed:
            failure, self._failure = self._failure, None
        if failure:
            raise CheckpointError(failure)

    def finish(self) -> None:
        with self._changed:
            patience = sum(_patience_for(each.checkpoint) for each in self._queue) * len(self._jobs)
            if not self._changed.wait_for(lambda: not self._queue, patience):
                self._failure = (
                    f"{self._queue[0].checkpoint} was still being uploaded after {patience:.0f} s. "
                    "The next run that saves to its folder will finish the upload"
                )
            self._is_closed = True
            self._changed.notify_all()
        self.check()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._is_closed)
                if self._is_closed:
                    return
                upload = self._queue[0]
            failure = self._send(upload.checkpoint)
            is_settled = not failure or not _is_whole(upload.checkpoint)
            for mark in upload.marks if is_settled else ():
                with contextlib.suppress(OSError):
                    mark.unlink()
            with self._changed:
                del self._queue[0]
                self._failure = self._failure or failure
                self._failed += [] if is_settled else [upload]
                self._changed.notify_all()

    def _send(self, checkpoint: Path) -> str | None:
        failure = None
        copies: list[str] = []  # the URLs at which it has arrived
        for job in self._jobs:
            if failure and job["kind"] == "to_mlflow":
                break
            outcome = self._try_in_turn(job, checkpoint, copies)
            if outcome.failure:
                failure = f"cannot upload {checkpoint} to {job['shown']}: {outcome.failure}"
            elif "://" in job["shown"]:
                copies.append(f"{job['shown']}/{outcome.answer}")
        return failure

    def _try_in_turn(self, job: Job, checkpoint: Path, copies: list[str]) -> remote.Outcome:
        for pause in (*PAUSES, None):
            patience = _patience_for(checkpoint)
            outcome = remote.run(
                job["kind"], job, patience, checkpoint=str(checkpoint), copies=copies
            )
            if not outcome.failure or outcome.is_refusal or pause is None or self._is_closed:
                break
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed, pause)
        return outcome
