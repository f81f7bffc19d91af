"""Has checkpoints uploaded in turn. The core calls it, as Uploads in training_run.h."""

import importlib.util
import json
import os
import random
import re
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from weightsync._checkpoints import uploader
from weightsync._checkpoints.options import Checkpoints, listed
from weightsync._errors import CheckpointError, Error

Job = dict[str, Any]  # as the uploader takes it

PAUSES = (1, 2, 4, 8, 16)  # seconds before each further try
_SLOWEST_LINK = 1e6  # bytes a second
_LONGEST_STALL = 600


def _without_secrets(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]*@", "", text)


def _require(library: str, extra: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise Error(f"that upload needs {library}. Install weightsync with its [{extra}] extra")


def _job_for(url: str, checkpoints: Checkpoints, folder: Path) -> Job:
    shown = _without_secrets(url).rstrip("/")
    if url.startswith("hf://"):
        found = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)((?:/[^/]+)*)/?", url)
        if not found:
            raise Error(f"a Hub URL is hf://OWNER/MODEL, and perhaps a folder, unlike {shown!r}")
        _require("huggingface_hub", "hub")
        return {"kind": "hub", "shown": shown, "repository": found[1], "within": found[2]}
    import fsspec

    protocol = fsspec.utils.get_protocol(url)
    if protocol == "file":
        url = str(Path(url.removeprefix("file://")).expanduser().resolve())
        if url == str(folder.resolve()):
            raise Error(f"upload names the checkpoints' own folder, {folder}")
    before = random.getstate()
    try:
        system = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise Error(f"cannot upload to {shown}: {error}") from error
    finally:
        random.setstate(before)
    job: Job = {"kind": "files", "shown": shown, "url": url, "overwrite": checkpoints.overwrite}
    implementation = protocol, f"{system.__module__}.{system.__name__}"
    return job | {"conf": fsspec.config.conf, "implementation": implementation}


def _patience_for(checkpoint: Path) -> float:
    size = sum(file.stat().st_size for file in checkpoint.rglob("*") if file.is_file())
    return _LONGEST_STALL + size / _SLOWEST_LINK


class Uploads:
    def __init__(self, checkpoints: Checkpoints, folder: Path) -> None:
        urls = map(os.fspath, listed(checkpoints.upload))
        self._jobs = [_job_for(url, checkpoints, folder) for url in urls]
        if model := checkpoints.mlflow:
            _require("mlflow", "mlflow")
            source = next((job["shown"] for job in self._jobs if "://" in job["shown"]), None)
            job = {"kind": "mlflow", "shown": f"the MLflow model {model}", "model": model}
            self._jobs.append(job | {"source": source, "run": None, "uris": ()})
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
        if self._jobs[-1]["kind"] == "mlflow" and (mlflow := sys.modules.get("mlflow")):
            self._jobs[-1]["uris"] = mlflow.get_tracking_uri(), mlflow.get_registry_uri()
            if active := mlflow.active_run():  # which only this thread sees
                self._jobs[-1]["run"] = active.info.run_id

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
            patience = sum(map(_patience_for, self._queue)) * len(self._jobs)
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
        for job in self._jobs:
            if failure and job["kind"] == "mlflow":
                break
            for pause in (*PAUSES, None):
                status, cause = _run(job, checkpoint)
                if status == 0:
                    break
                if pause is None or status == uploader.REFUSED or self._is_closed:
                    failure = f"cannot upload {checkpoint} to {job['shown']}: {cause}"
                    break
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed, pause)
        return failure


def _run(job: Job, checkpoint: Path) -> tuple[int, str]:
    """The uploader's exit status, and why it failed."""
    # As a script, it would find this package's modules in place of the standard ones.
    start = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    try:
        done = subprocess.run(
            [sys.executable, "-c", start, uploader.__file__],
            input=json.dumps(
                job | {"checkpoint": str(checkpoint), "path": list(map(str, sys.path))}
            ),
            capture_output=True,
            errors="replace",
            timeout=_patience_for(checkpoint),
        )
    except subprocess.TimeoutExpired as error:
        return 1, f"it took more than {error.timeout:.0f} s"
    except (OSError, TypeError) as error:
        return 1, str(error)
    _, has_answered, said = done.stdout.rpartition(uploader.ANSWER)
    cause = (
        said if has_answered else f"the uploader ended with {done.returncode}: {done.stderr[-500:]}"
    )
    return done.returncode, _without_secrets(cause.strip())
