"""Describes an upload's URL as a job, and runs the program in uploader.py on it."""

import importlib.util
import json
import os
import random
import re
import subprocess
import sys
from typing import Any, NamedTuple

from weightsync._checkpoints.options import Folder
from weightsync._checkpoints.upload import uploader
from weightsync._checkpoints.upload.uploader import Job
from weightsync._errors import Error


class Outcome(NamedTuple):
    answer: Any = None
    failure: str | None = None
    is_refusal: bool = False  # so that another try would be no use


def without_secrets(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]*@", "", text)


def require_library(library: str, extra: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise Error(f"that upload needs {library}. Install weightsync with its [{extra}] extra")


def location_of(place: Folder) -> str:
    """The same text for each way to write a folder or a URL."""
    text = os.fspath(place).removeprefix("file://")
    return text.rstrip("/") if "://" in text else os.path.realpath(os.path.expanduser(text))


def job_for(place: Folder) -> Job:
    """Its `kind` is the task that uploads there."""
    url, shown = location_of(place), without_secrets(os.fspath(place)).rstrip("/")
    job: Job = {"kind": "to_file_system", "shown": shown, "url": url}
    if url.startswith("hf://"):
        found = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)((?:/[^/]+)*)", url)
        if not found:
            raise Error(f"a Hub URL is hf://OWNER/MODEL, and perhaps a folder, unlike {shown!r}")
        require_library("huggingface_hub", "hub")
        job |= {"kind": "to_hub", "repository": found[1], "within": found[2]}
    import fsspec

    protocol, before = fsspec.utils.get_protocol(url), random.getstate()
    try:
        system = fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise Error(f"cannot upload to {shown}, or resume from there: {error}") from error
    finally:
        random.setstate(before)
    return job | {
        "conf": fsspec.config.conf,
        "implementation": (protocol, f"{system.__module__}.{system.__name__}"),
        "is_object_store": any(each in uploader.OBJECT_STORES for each in re.split("::|://", url)),
    }


def run(task: str, job: Job, patience: float, **more: Any) -> Outcome:
    # As a script, it would find this package's modules in place of the standard ones.
    start = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    more |= {"task": task, "patience": patience, "path": list(map(str, sys.path))}
    try:
        done = subprocess.run(
            [sys.executable, "-c", start, uploader.__file__],
            input=json.dumps(job | more),
            capture_output=True,
            errors="replace",
            timeout=patience,
        )
    except subprocess.TimeoutExpired:
        return Outcome(failure=f"it took more than {patience:.0f} s")
    except (OSError, TypeError) as error:
        return Outcome(failure=str(error))
    said = done.stdout.partition(uploader.ANSWER)[2].partition("\n")[0]
    if said and done.returncode == 0:
        return Outcome(json.loads(said))
    cause = said or f"the uploader ended with {done.returncode}: {done.stderr[-500:]}"
    return Outcome(None, without_secrets(cause.strip()), done.returncode == uploader.REFUSED)
