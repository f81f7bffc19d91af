"""Finds the checkpoint to resume from."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from weightsync._checkpoints.downloads import CheckpointDownload, DamagedDownload
from weightsync._checkpoints.ranks import Ranks
from weightsync._checkpoints.sources import Candidate, CheckpointSources, checkpoints_in, damage_in
from weightsync._errors import CheckpointError

_ADAPTER_FILE = "adapter_model.safetensors"

Result = TypeVar("Result")


class ChosenCheckpoint(NamedTuple):
    path: Path  # a local folder that has the checkpoint's files
    metadata: dict[str, Any]  # the same dict as in a Candidate
    # Whether every rank can read `path`. If not, rank 0 broadcasts the tensors.
    is_seen_by_all: bool
    is_distributed: bool = False  # whether torch.distributed.checkpoint has saved it
    download: CheckpointDownload | None = (
        None  # for a URL. `path` then has only what this has fetched.
    )

    @property
    def shown(self) -> str:
        """The URL or path to show in messages."""
        return str(self.metadata.get("url", self.path))


def _candidates(sources: CheckpointSources, name: str | None) -> list[Candidate]:
    """Lists the checkpoints that match `name`, from the oldest to the newest."""
    is_picked = name not in (None, "latest")
    found = sources.candidates(of_any_run=is_picked)
    # A run's checkpoints are sorted by restarts, so the last count is the highest.
    most_restarts = {each["run"]: each["restarts"] for _, each in found if "run" in each}
    for _, metadata in found:
        metadata["most_restarts"] = most_restarts.get(metadata.get("run", ""))
    for note in sources.notes:
        warn(note)
    if is_picked:
        names = ", ".join(dict.fromkeys(metadata["name"] for _, metadata in found[-10:])) or "none"
        found = [each for each in found if each[1]["name"] == name]
        if not found:
            raise CheckpointError(
                f"{sources.shown} has no checkpoint named {name!r}. It has {names}"
            )
    return found


def _damage(ranks: Ranks, path: Path, metadata: dict[str, Any]) -> tuple[list[Any], bool]:
    """Collective. Checks a checkpoint. Each rank that can see its folder hashes a part of it.

    Returns the damage as a list of (text, is_vital), and whether all ranks can see the folder.
    """

    def can_see() -> bool:
        return ranks.rank == 0 or any(
            each.get("version_id") == metadata["version_id"] for _, each in checkpoints_in(path)
        )

    seeing = [rank for rank, can in enumerate(ranks.run_on_all(can_see)) if can]

    def inspect() -> Any:
        return (
            damage_in(path, seeing.index(ranks.rank), len(seeing)) if ranks.rank in seeing else []
        )

    damage = [each for found in ranks.run_on_all(inspect) for each in found]
    return damage, len(seeing) == ranks.size


def choose_foreign(
    ranks: Ranks, folder: Path | None, prefers_adapter: bool
) -> ChosenCheckpoint | None:
    """Collective. Returns `folder` as step 0, if transformers, diffusers or PEFT has saved it."""

    def sizes_in(path: Path) -> dict[str, int]:
        return {file.name: file.stat().st_size for file in path.glob("*.safetensors")}

    def look() -> tuple[str, dict[str, int]]:
        if folder is None or not folder.is_dir() or checkpoints_in(folder):
            return "", {}
        return str(folder), sizes_in(folder)

    path, sizes = ranks.run_on_rank_zero(look)
    if not sizes:
        return None
    metadata: dict[str, Any] = {"step": 0, "export": "model", "has_state": False, "files": []}
    if _ADAPTER_FILE in sizes and (prefers_adapter or len(sizes) == 1):
        metadata |= {"export": "adapter", "file": _ADAPTER_FILE}
    return ChosenCheckpoint(
        Path(path), metadata, all(ranks.run_on_all(lambda: sizes_in(Path(path)) == sizes))
    )


def use_newest(
    ranks: Ranks,
    sources: CheckpointSources,
    name: str | None,
    needs_state: bool,
    use: Callable[[ChosenCheckpoint], Result],
) -> Result | None:
    """Collective. Calls `use` with the newest usable checkpoint. Returns None if there is none.

    Skips, with a warning, those that are damaged or lack the resume state that is needed, and
    raises if none is left. A checkpoint at a URL may turn out to be damaged only within `use`. Only
    rank 0's `sources` and `name` are searched.
    """
    candidates = ranks.run_on_rank_zero(lambda: _candidates(sources, name))
    reasons: dict[str, str] = {}
    left = list(candidates)
    while left:
        path, metadata = left.pop()
        if metadata["has_newer_format"]:
            raise CheckpointError(metadata["fault"])
        if "fault" in metadata:
            reasons[metadata["name"]] = f"is damaged: {metadata['fault']}"
            continue
        if needs_state and not metadata["can_resume"]:
            reasons[metadata["name"]] = "has no resume state"
            continue
        damage: list[Any] = []
        if "url" in metadata:
            download = CheckpointDownload(ranks, sources, path, metadata)
            choice = ChosenCheckpoint(download.path, metadata, ranks.size == 1, download=download)
        else:
            damage, is_seen_by_all = _damage(ranks, Path(path), metadata)
            choice = ChosenCheckpoint(Path(path), metadata, is_seen_by_all)
        if not (vital := [text for text, is_vital in damage if is_vital]):
            _warn_of_choice(choice, reasons, [text for text, _ in damage])
            try:
                return use(choice)
            except DamagedDownload as error:
                vital = [str(error)]
        reasons[metadata["name"]] = f"is damaged: {vital[0]}"
        # Try abandoned checkpoints, which the run has rolled back from, last.
        left.sort(key=lambda each: not each[1]["is_abandoned"])
    if not candidates:
        return None
    summary = "; ".join(f"{skipped} {reason}" for skipped, reason in list(reasons.items())[:5])
    if needs_state and "has no resume state" in reasons.values():
        summary += ". Save with state=, or take the weights alone with weights_only=True"
    raise CheckpointError(
        f"nothing in {ranks.run_on_rank_zero(lambda: sources.shown)} can be resumed: {summary}"
    )


def _warn_of_choice(choice: ChosenCheckpoint, reasons: dict[str, str], changes: list[str]) -> None:
    for skipped, reason in reasons.items():
        warn(f"passing over {skipped}, which {reason}")
    if reasons and choice.metadata["is_abandoned"]:
        warn(f"resuming from {choice.metadata['name']}, although the run has gone back from there")
    warn_of_changes(choice, changes)


def warn_of_changes(choice: ChosenCheckpoint, changes: list[str]) -> None:
    for text in changes:
        warn(f"in {choice.shown}, {text}. Resuming does not read that file")


def warn(message: str) -> None:
    warnings.warn(f"weightsync: {message}", RuntimeWarning, stacklevel=4)
