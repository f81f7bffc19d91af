"""Uploads checkpoints in turn, on a thread. The core calls it, as Uploads in training_run.h."""

import json
import os
import threading
from pathlib import Path

from weightsync._checkpoints.destinations import FileSystem, Hub, Mlflow, without_secrets
from weightsync._checkpoints.options import Checkpoints, listed
from weightsync._errors import CheckpointError, Error

PAUSES = (1, 2, 4, 8, 16)  # seconds before each further try
_SLOWEST_LINK = 1e6  # bytes a second
_LONGEST_STALL = 600


class Uploads:
    def __init__(self, checkpoints: Checkpoints, folder: Path) -> None:
        self._places: list[FileSystem | Hub | Mlflow] = []
        for url in map(os.fspath, listed(checkpoints.upload)):
            place = Hub(url) if url.startswith("hf://") else FileSystem(url, checkpoints.overwrite)
            if isinstance(place, FileSystem) and place.holds(folder):
                raise Error(f"upload names the checkpoints' own folder, {folder}")
            self._places.append(place)
        if checkpoints.mlflow:
            source = next((each.url for each in self._places if "://" in each.url), None)
            self._places.append(Mlflow(checkpoints.mlflow, source))
        self._changed = threading.Condition()
        self._queue: list[Path] = []  # the first is under way
        self._failed: list[Path] = []  # which get another turn behind the next checkpoint
        self._failure: str | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="weightsync-upload", daemon=True)

    def prepare(self) -> None:
        """On the trainer's thread, before a save."""
        if self._thread.ident is None:
            self._thread.start()
        for place in self._places:
            if isinstance(place, Mlflow):
                place.note_active_run()

    def add(self, path: bytes) -> None:
        with self._changed:
            for each in (Path(os.fsdecode(path)), *self._failed):
                if each not in self._queue[1:]:
                    self._queue.append(each)
            self._failed.clear()
            self._changed.notify_all()

    def pending(self) -> set[str]:
        with self._changed:
            return {each.name for each in self._queue + self._failed}

    def check(self) -> None:
        with self._changed:
            failure, self._failure = self._failure, None
        if failure:
            raise CheckpointError(failure)

    def finish(self) -> None:
        with self._changed:
            files = (file for each in self._queue for file in each.rglob("*") if file.is_file())
            size = sum(file.stat().st_size for file in files) * len(self._places)
            patience = _LONGEST_STALL + size / _SLOWEST_LINK
            if not self._changed.wait_for(lambda: not self._queue, patience):
                self._failure = f"{self._queue[0]} was still being uploaded after {patience:.0f} s"
            self._is_closed = True
            self._changed.notify_all()
        self.check()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._is_closed)
                if self._is_closed:
                    return
                checkpoint = self._queue[0]
            failure = self._send(checkpoint)
            with self._changed:
                del self._queue[0]
                if failure:
                    self._failure = self._failure or failure
                    self._failed += [checkpoint] if checkpoint.exists() else []
                self._changed.notify_all()

    def _send(self, checkpoint: Path) -> str | None:
        failure = None
        for place in self._places:
            if failure and isinstance(place, Mlflow):
                break
            for pause in (*PAUSES, None):
                try:
                    record = json.loads((checkpoint / "weightsync.json").read_bytes())
                    place.send(checkpoint, record)
                    break
                except Exception as error:  # each library has exceptions of its own
                    if pause is None or isinstance(error, Error):
                        cause = without_secrets(f"{type(error).__name__}: {error}")
                        failure = f"cannot upload {checkpoint} to {place.url}: {cause}"
                        break
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed, pause)
        return failure
