"""Uploads checkpoints one at a time, on a background thread."""

import contextlib
import os
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from weightsync._checkpoints.options import Checkpoints, Folder, listed
from weightsync._checkpoints.sources import damage_in
from weightsync._checkpoints.upload import remote
from weightsync._errors import CheckpointError, Error
from weightsync._remote.file_systems import Job
from weightsync._remote.locations import location_of

PAUSES = (1, 2, 4, 8, 16)  # seconds before each retry
_SLOWEST_LINK = 1e6  # bytes a second
_LONGEST_STALL = 600
_LONGEST_CHECK = 30


class _Upload(NamedTuple):
    checkpoint: Path
    # Marker files, which show that the upload is pending even after a crash.
    marks: list[Path]


def _job_for(location: Folder, checkpoints: Checkpoints, folder: Path) -> Job:
    job = remote.job_for(location)
    if job["url"] == location_of(folder):
        raise Error(f"upload names the checkpoints' own folder, {folder}")
    if job["is_object_store"]:
        # Only a permanent failure counts, as an unreachable store may be back by the first save.
        result = remote.run("check_bucket", job, _LONGEST_CHECK)
        if result.is_permanent:
            raise CheckpointError(f"cannot upload to {job['shown']}: {result.failure}")
    options = ("overwrite", "metric", "commit_message", "public")
    return job | {name: getattr(checkpoints, name) for name in options}


def _is_whole(checkpoint: Path) -> bool:
    try:
        return not any(is_vital for _, is_vital in damage_in(checkpoint))
    except Error:
        return False


def _timeout_for(checkpoint: Path) -> float:
    size = 0
    with contextlib.suppress(OSError):  # the checkpoint is being replaced
        size = sum(file.stat().st_size for file in checkpoint.rglob("*") if file.is_file())
    return _LONGEST_STALL + size / _SLOWEST_LINK


class Uploads:
    """Implements Uploads in trainer_side/checkpoint/training_run.h: `add`, `check`, `finish`.

    The trainer's thread calls `prepare`. The upload thread works through `_queue`, and runs a
    subprocess for each destination. `_changed` guards `_queue`, `_failed`, `_failure` and
    `_is_closed`.

    An upload is queued, in progress (first in `_queue`), failed or settled. A failed upload is
    queued again by the next `add`. Invariant: its marker files are deleted only when it is settled,
    which means that it has reached every destination or that the local checkpoint is damaged or
    gone.
    """

    def __init__(self, checkpoints: Checkpoints, folder: Path) -> None:
        self._jobs = [_job_for(each, checkpoints, folder) for each in listed(checkpoints.upload)]
        if model := checkpoints.mlflow:
            remote.require_library("mlflow", "mlflow")
            job = {"kind": "to_mlflow", "shown": f"the MLflow model {model}", "model": model}
            self._jobs.append(job | {"run": None, "uris": ()})
        self._registers_all = checkpoints.register == "all"
        self.has_run_ended = False
        """Set by a `close` that no error has caused, after which the last checkpoint is final."""
        self._newest: Path | None = None
        self._last: tuple[Path, list[str]] | None = None  # `_newest` once uploaded, and its URLs
        self._changed = threading.Condition()
        self._queue: list[_Upload] = []  # the first is in progress
        self._failed: list[_Upload] = []  # retried after the next checkpoint
        self._failure: str | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="weightsync-upload", daemon=True)

    def prepare(self) -> None:
        """Runs on the trainer's thread before a save, to read MLflow's current settings."""
        if self._thread.ident is None:
            self._thread.start()
        if self._jobs[-1]["kind"] == "to_mlflow" and (mlflow := sys.modules.get("mlflow")):
            self._jobs[-1]["uris"] = mlflow.get_tracking_uri(), mlflow.get_registry_uri()
            if active := mlflow.active_run():  # the active run is thread-local
                self._jobs[-1]["run"] = active.info.run_id

    def add(self, path: bytes, mark: bytes) -> None:
        if self._thread.ident is None:  # the publisher closes before any publish or save
            self.prepare()
        with self._changed:
            self._newest, self._last = Path(os.fsdecode(path)), None
            for new in (_Upload(self._newest, [Path(os.fsdecode(mark))]), *self._failed):
                same = (each for each in self._queue[1:] if each.checkpoint == new.checkpoint)
                if waiting := next(same, None):
                    waiting.marks.extend(new.marks)
                else:
                    self._queue.append(new)
            self._failed.clear()
            self._changed.notify_all()

    def check(self) -> None:
        """Raises the first failure since the last check."""
        with self._changed:
            failure, self._failure = self._failure, None
        if failure:
            raise CheckpointError(failure)

    def wait(self) -> None:
        """Waits for the queue to empty, up to a timeout."""
        with self._changed:
            timeout = sum(_timeout_for(each.checkpoint) for each in self._queue) * len(self._jobs)
            if not self._changed.wait_for(lambda: not self._queue, timeout):
                self._failure = (
                    f"{self._queue[0].checkpoint} was still being uploaded after {timeout:.0f} s. "
                    "The next run that saves to its folder will finish the upload"
                )

    def finish(self) -> None:
        """Waits, and then stops the thread."""
        self.wait()
        with self._changed:
            last, self._last = self._last, None
        try:
            if last and self.has_run_ended and not self._registers_all:
                self._register(*last)
        finally:
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()
        self.check()

    def _register(self, checkpoint: Path, copies: list[str]) -> None:
        job = self._jobs[-1]
        if failure := self._run_with_retries(job, checkpoint, copies).failure:
            raise CheckpointError(f"cannot register {checkpoint} in {job['shown']}: {failure}")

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
        """Uploads to every destination, and returns the last failure, if any."""
        failure = None
        copies: list[str] = []  # the checkpoint's URLs after the uploads so far
        for job in self._jobs:
            if job["kind"] == "to_mlflow" and (failure or not self._registers_all):
                break
            result = self._run_with_retries(job, checkpoint, copies)
            if result.failure:
                failure = f"cannot upload {checkpoint} to {job['shown']}: {result.failure}"
            elif "://" in job["shown"]:
                copies.append(f"{job['shown']}/{result.answer}")
        if checkpoint == self._newest:
            self._last = None if failure else (checkpoint, copies)
        return failure

    def _run_with_retries(self, job: Job, checkpoint: Path, copies: list[str]) -> remote.TaskResult:
        for pause in (*PAUSES, None):
            timeout = _timeout_for(checkpoint)
            result = remote.run(
                job["kind"], job, timeout, checkpoint=str(checkpoint), copies=copies
            )
            if not result.failure or result.is_permanent or pause is None or self._is_closed:
                break
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed, pause)
        return result
