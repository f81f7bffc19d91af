"""Describes an upload's URL as a job, and runs uploader.py on that job in a subprocess."""

import importlib.util
import json
import os
import re
import subprocess
from typing import Any, NamedTuple

from weightsync._checkpoints.options import Folder
from weightsync._checkpoints.upload import uploader
from weightsync._errors import Error
from weightsync._remote.file_systems import Job, is_object_store
from weightsync._remote.locations import command_for, location_of, settings_for, without_secrets


class TaskResult(NamedTuple):
    answer: Any = None
    failure: str | None = None
    is_permanent: bool = False  # whether a retry would fail too


def require_library(library: str, extra: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise Error(f"that upload needs {library}. Install weightsync with its [{extra}] extra")


def job_for(location: Folder) -> Job:
    """Describes a destination. The job's "kind" is the function of uploader.py that uploads."""
    url, shown = location_of(location), without_secrets(os.fspath(location)).rstrip("/")
    job: Job = {"kind": "to_file_system", "shown": shown, "url": url}
    if url.startswith("hf://"):
        found = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)((?:/[^/]+)*)", url)
        if not found:
            raise Error(f"a Hub URL is hf://OWNER/MODEL, and perhaps a folder, unlike {shown!r}")
        require_library("huggingface_hub", "hub")
        job |= {"kind": "to_hub", "repository": found[1], "within": found[2]}
    try:
        return job | settings_for(url) | {"is_object_store": is_object_store(url)}
    except (ImportError, ValueError) as error:
        raise Error(f"cannot upload to {shown}, or resume from there: {error}") from error


def run(task: str, job: Job, timeout: float, **more: Any) -> TaskResult:
    """Runs the function `task` of uploader.py, with `more` added to the job."""
    more |= {"task": task, "timeout": timeout}
    try:
        done = subprocess.run(
            command_for(uploader.__name__),
            input=json.dumps(job | more),
            capture_output=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        return TaskResult(failure=f"it took more than {timeout:.0f} s")
    except (OSError, TypeError) as error:
        return TaskResult(failure=str(error))
    printed = done.stdout.partition(uploader.ANSWER)[2].partition("\n")[0]
    if printed and done.returncode == 0:
        return TaskResult(json.loads(printed))
    cause = printed or f"the uploader ended with {done.returncode}: {done.stderr[-500:]}"
    return TaskResult(
        None, without_secrets(cause.strip()), done.returncode == uploader.PERMANENT_FAILURE
    )
