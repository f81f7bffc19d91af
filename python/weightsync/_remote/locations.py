"""Checks a folder or a URL, and describes it for the programs that call fsspec."""

import json
import os
import random
import re
import sys
from pathlib import Path
from typing import NamedTuple

from weightsync._errors import Error, require_utf8
from weightsync._remote.file_systems import Job

Location = str | os.PathLike[str]


class StoreAccess(NamedTuple):
    """Mirrors StoreAccess in sync/store/objects.h. The binding reads it by name."""

    location: bytes
    program: list[bytes]
    settings: str
    timeout: float


def without_secrets(text: str) -> str:
    """Drops the user, the password and the query of each URL in the text."""
    return re.sub(r"://(?:[^/@\s:]*:\S*@|[^/@\s]*@)?([^\s?]*)(?:\?\S*)?", r"://\1", text)


def refuse_broken_url(text: str) -> None:
    """Keeps a mistyped URL, or one that went through `Path`, from naming a folder on this host."""
    if start := re.match(r"[a-z][a-z0-9+]+:/(?!/)|(s3|gs|gcs|az|abfs)//", text, re.IGNORECASE):
        raise Error(
            f"a URL begins like s3://, and not like {start[0]}. Give it as a str, not a Path"
        )


def location_of(location: Location) -> str:
    """Normalises a folder or URL, so that all ways to write it give the same text."""
    refuse_broken_url(os.fspath(location))
    text = os.fspath(location).removeprefix("file://")
    return text.rstrip("/") if "://" in text else os.path.realpath(os.path.expanduser(text))


def command_for(module: str) -> list[str]:
    """Returns the command that runs one of weightsync's modules as a program."""
    # If launch.py ran as a script, the modules in its folder would shadow the standard ones.
    start = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    launcher = str(Path(__file__).with_name("launch.py"))
    return [sys.executable, "-c", start, launcher, module, *map(str, sys.path)]


def settings_for(url: str) -> Job:
    """Returns what another process needs to open the URL as this one would.

    Raises ImportError or ValueError if fsspec has no file system for it.
    """
    import fsspec

    protocol, before = fsspec.utils.get_protocol(url), random.getstate()
    try:
        system = fsspec.get_filesystem_class(protocol)
    finally:
        random.setstate(before)
    implementation = protocol, f"{system.__module__}.{system.__name__}"
    return {"conf": fsspec.config.conf, "implementation": implementation}


def access_to(option: str, location: object, timeout: float) -> StoreAccess:
    """`option` names the location in errors."""
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not text or not isinstance(text, str) or "\0" in text:
        raise Error(f"{option} must be a folder or a URL, not {without_secrets(repr(location))}")
    if "://" not in (text := location_of(text)):
        return StoreAccess(os.fsencode(text), [], "", timeout)
    require_utf8(option, without_secrets(text))
    try:
        settings = json.dumps(settings_for(text))
    except (ImportError, TypeError, ValueError) as error:
        raise Error(f"cannot use {without_secrets(text)}: {error}") from error
    program = list(map(os.fsencode, command_for("weightsync._remote.objects")))
    return StoreAccess(text.encode(), program, settings, timeout)
