"""Searches for checkpoints to resume from, in a folder and in the URLs that it is uploaded to."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from weightsync import _native
from weightsync._checkpoints.options import Checkpoints, Folder, is_url, listed, local_folder
from weightsync._checkpoints.upload import remote
from weightsync._checkpoints.upload.uploader import METADATA_FILE
from weightsync._errors import CheckpointError
from weightsync._remote.file_systems import Job
from weightsync._remote.locations import location_of, without_secrets

# A checkpoint's path, and its metadata as text_of in binding/checkpoints.cc formats it. For a
# checkpoint at a URL, the path is a temporary folder that holds only weightsync.json. Its metadata
# also has the checkpoint's URL as "url", the run's URL as "home", and as "origin" the URL that was
# searched and the checkpoint's name there.
Candidate = tuple[str, dict[str, Any]]

# How many levels of a folder are searched for other programs' checkpoints.
_DEPTH = 3
_OF_CHECKPOINTS = (METADATA_FILE, "*.safetensors", ".metadata", "*.distcp")
_PICKLES = ("*.pt", "*.pth", "*.ckpt", "pytorch_model*.bin")
# If a crash leaves this folder behind, the next save deletes it.
_DOWNLOAD = ".download-{}.weightsync-draft"
_LONGEST_LISTING = 300  # seconds


def checkpoints_in(*folders: Path) -> list[Candidate]:
    """Lists checkpoints from the oldest to the newest. A folder may itself be a checkpoint."""
    found = _native.list_checkpoints(*map(os.fsencode, folders))
    return [(os.fsdecode(path), json.loads(metadata)) for path, metadata in found]


def damage_in(checkpoint: Path, part: int = 0, parts: int = 1) -> Any:
    """Checks one of `parts` shares of a checkpoint. Returns a list of (text, is_vital)."""
    return json.loads(_native.damage_in(os.fsencode(checkpoint), part, parts))


def _files_in(folder: Path) -> Iterator[str]:
    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise CheckpointError(f"cannot tell whether {folder} holds checkpoints: {error}")

    for root, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        within = Path(root).relative_to(folder)
        is_deepest = len(within.parts) + 1 == _DEPTH
        folders[:] = sorted(
            name for name in folders if not (is_deepest or name[0] == "." or name == "lost+found")
        )
        yield from (
            str(within / name) for name in sorted(files, key=lambda name: name != METADATA_FILE)
        )


def _refuse_other_checkpoints(location: str, files: Iterator[str]) -> None:
    """Raises if a location with no checkpoint to resume has files that look like one.

    Otherwise the run would silently start over, next to its earlier results.
    """
    for file in map(PurePosixPath, files):
        is_hidden = any(part.startswith(".") for part in file.parent.parts)
        if is_hidden or not any(map(file.match, _OF_CHECKPOINTS + _PICKLES)):
            continue
        folder = "/".join((location, *file.parent.parts))
        if file.name == METADATA_FILE:
            raise CheckpointError(
                f"{location} has no checkpoint of its own, but {folder} is one. Pass that folder "
                "to resume from it, or start afresh in an empty folder"
            )
        if file.parent.parent.name == "anchors":
            advice = "It is a store's anchor, which has no resume state"
        elif is_url(location):
            advice = "If an upload was cut off, a run with its local folder will finish it"
        elif file.suffix == ".safetensors":
            advice = "To take its weights, pass that folder with weights_only=True"
        elif file.name.endswith(("model_states.pt", "optim_states.pt")):
            advice = "Load it with DeepSpeed's load_checkpoint, and then save to a new folder"
        elif file.suffix == ".distcp":
            advice = "If its save has ended, pass that folder to resume from it"
        else:
            advice = "To take its weights, run `weightsync convert` on it first"
        raise CheckpointError(
            f"{folder} is not a checkpoint of weightsync's, but holds {file.name}. {advice}. To "
            "start afresh, save to an empty place"
        )


def _refuse_broken_links(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_symlink() and not path.exists():
            raise CheckpointError(
                f"{path} is a link to {path.readlink()}, which does not exist. Mount or create "
                "that folder, or remove the link"
            )


def _refuse_missing_checkpoints(folder: Path) -> None:
    """Raises if a folder has no checkpoint, but links show that there should be one."""
    if folder.is_dir():
        _refuse_broken_links(each for each in sorted(folder.iterdir()) if each.name[0] != ".")
    elif (folder.parent / "latest").is_symlink():
        _refuse_broken_links([folder.parent / "latest"])
        raise CheckpointError(
            f"{folder} does not exist, but {folder.parent} is a run's folder. Pass that folder or "
            f"one of its checkpoints, or create {folder} to start afresh there"
        )


class CheckpointSources:
    """The folder and the URLs to resume from. Only rank 0 searches.

    A download goes into the run's folder if `may_write` is true, and otherwise into a temporary
    folder. It is deleted when the `with` block ends.
    """

    def __init__(self, given: Folder | Checkpoints, timeout: float, may_write: bool) -> None:
        self.folder = None if is_url(given) else local_folder(given)
        self._urls = listed(given.upload) if isinstance(given, Checkpoints) else []
        if self.folder is None:
            self._urls = [str(given).rstrip("/").removesuffix("/latest")]
        self.shown = str(self.folder or without_secrets(self._urls[0]))
        self.notes: list[str] = []
        self.timeout, self._may_write = timeout, may_write
        # Each URL's job, keyed by the temporary folder that holds the metadata from that URL.
        self._jobs: dict[Path, Job] = {}
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "CheckpointSources":
        return self

    def __exit__(self, *failure: object) -> None:
        self._stack.close()

    def locations(self) -> list[str]:
        return [location_of(each) for each in (self.folder, *self._urls) if each]

    def candidates(self, of_any_run: bool) -> list[Candidate]:
        """Lists all locations' checkpoints, from the oldest to the newest.

        Raises if there are none, but a location seems to hold some other kind of checkpoint.
        """
        folders = [self._checked_folder(self.folder)] if self.folder else []
        local = checkpoints_in(*folders)
        others = [
            self._fetch_metadata(remote.job_for(url), is_needed=not local) for url in self._urls
        ]
        found = checkpoints_in(*self._jobs, *folders) if self._jobs else local
        for path, metadata in found:
            if origin := self._origin_of(path):
                job, name = origin
                metadata["origin"] = job["url"], name
                metadata["url"] = f"{job['shown']}/{name}".rstrip("/")
                metadata["home"] = job["url"] if name else job["url"].rpartition("/")[0]
        runs = [metadata["run"] for _, metadata in local if "run" in metadata]
        if runs and not of_any_run:  # other runs may upload to the same URL
            found = [(p, r) for p, r in found if "url" not in r or r.get("run") == runs[-1]]
        if not found:
            for folder in folders:
                _refuse_other_checkpoints(str(folder), _files_in(folder))
                _refuse_missing_checkpoints(folder)
            for shown, files in others:
                _refuse_other_checkpoints(shown, iter(files))
        return found

    def folder_for_download(self, rank: int) -> Path:
        """Returns an empty folder. Another rank than 0 may be on a host that lacks the run's."""
        if not (self.folder and self._may_write and (rank == 0 or self.folder.is_dir())):
            return self._temporary_folder()
        into = self.folder / _DOWNLOAD.format(rank)
        shutil.rmtree(into, ignore_errors=True)
        into.mkdir(parents=True)
        self._stack.callback(shutil.rmtree, into, ignore_errors=True)
        return into

    def _checked_folder(self, folder: Path) -> Path:
        if folder.is_file():
            raise CheckpointError(f"{folder} is a file. Pass the folder that holds it")
        _refuse_broken_links(each for each in (folder, *folder.parents) if each.name != "latest")
        return folder

    def _temporary_folder(self) -> Path:
        made = tempfile.TemporaryDirectory(prefix="weightsync-", ignore_cleanup_errors=True)
        return Path(self._stack.enter_context(made))

    def _fetch_metadata(self, job: Job, is_needed: bool) -> tuple[str, list[str]]:
        """Downloads the metadata of a URL's checkpoints.

        Returns the URL to show in messages and, if it has no checkpoints, the files that it has.
        """
        into, timeout = self._temporary_folder(), min(_LONGEST_LISTING, self.timeout / 2)
        done = remote.run("fetch_records", job, timeout, into=str(into), depth=_DEPTH)
        if done.failure and is_needed:
            raise CheckpointError(
                f"cannot tell whether {job['shown']} holds checkpoints: {done.failure}"
            )
        if done.failure:
            self.notes.append(
                f"only {self.folder} is searched, as {job['shown']} cannot be read: {done.failure}"
            )
        else:
            self._jobs[into] = job
        return job["shown"], done.answer or []

    def _origin_of(self, path: str) -> tuple[Job, str] | None:
        """Returns the job for a candidate's URL and its name there, or None if it is local.

        The name is empty if the URL is that of the checkpoint itself.
        """
        for folder, job in self._jobs.items():
            if Path(path).is_relative_to(folder):
                return job, "".join(Path(path).relative_to(folder).parts)
        return None
