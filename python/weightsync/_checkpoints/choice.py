"""Finds the checkpoint to resume from."""

import functools
import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from weightsync import _native
from weightsync._checkpoints.ranks import Ranks
from weightsync._checkpoints.sources import Candidate, Sources, checkpoints_in
from weightsync._errors import CheckpointError

_ADAPTER_FILE = "adapter_model.safetensors"


class Choice(NamedTuple):
    path: Path  # which has its files
    record: dict[str, Any]  # as in a Candidate
    is_seen_by_all: bool

    @property
    def shown(self) -> str:
        return str(self.record.get("url", self.path))


def _candidates(sources: Sources, name: str | None) -> list[Candidate]:
    is_picked = name not in (None, "latest")
    found = sources.candidates(of_any_run=is_picked)
    most: dict[str, int] = {}
    for _, record in found:  # in which a run's restarts never fall
        if "run" in record:
            most[record["run"]] = record["restarts"]
    for _, record in found:
        record["most_restarts"] = most.get(record.get("run", ""))
    for note in sources.notes:
        warn(note)
    if is_picked:
        names = ", ".join(dict.fromkeys(record["name"] for _, record in found[-10:])) or "none"
        found = [each for each in found if each[1]["name"] == name]
        if not found:
            raise CheckpointError(
                f"{sources.shown} has no checkpoint named {name!r}. It has {names}"
            )
    return found


def _damage(ranks: Ranks, path: Path, record: dict[str, Any]) -> tuple[list[Any], bool]:
    """Collective. The ranks that see the checkpoint each hash a part of it."""

    def sees() -> bool:
        return ranks.rank == 0 or any(
            each.get("version_id") == record["version_id"] for _, each in checkpoints_in(path)
        )

    seeing = [rank for rank, does in enumerate(ranks.poll(sees)) if does]

    def inspect() -> Any:
        if ranks.rank not in seeing:
            return []
        part = seeing.index(ranks.rank)
        return json.loads(_native.damage_in(os.fsencode(path), part, len(seeing)))

    return [each for found in ranks.poll(inspect) for each in found], len(seeing) == ranks.size


def choose_foreign(ranks: Ranks, folder: Path | None, prefers_adapter: bool) -> Choice | None:
    """Collective. The folder itself, as step 0, if transformers, diffusers or PEFT has saved it."""

    def sizes_in(path: Path) -> dict[str, int]:
        return {file.name: file.stat().st_size for file in path.glob("*.safetensors")}

    def look() -> tuple[str, dict[str, int]]:
        if folder is None or not folder.is_dir() or checkpoints_in(folder):
            return "", {}
        return str(folder), sizes_in(folder)

    path, sizes = ranks.ask_first(look)
    if not sizes:
        return None
    record: dict[str, Any] = {"step": 0, "export": "model", "has_state": False, "files": []}
    if _ADAPTER_FILE in sizes and (prefers_adapter or len(sizes) == 1):
        record |= {"export": "adapter", "file": _ADAPTER_FILE}
    return Choice(Path(path), record, all(ranks.poll(lambda: sizes_in(Path(path)) == sizes)))


def choose(ranks: Ranks, sources: Sources, name: str | None, needs_state: bool) -> Choice | None:
    """Collective. Only rank 0's sources and name count."""
    candidates = ranks.ask_first(lambda: _candidates(sources, name))
    reasons: dict[str, str] = {}
    left = list(candidates)
    while left:
        path, record = left.pop()
        if record["has_newer_format"]:
            raise CheckpointError(record["fault"])
        if "fault" in record:
            reasons[record["name"]] = f"is damaged: {record['fault']}"
            continue
        if needs_state and not record["can_resume"]:
            reasons[record["name"]] = "has no resume state"
            continue
        if "url" in record:
            path = ranks.ask_first(functools.partial(sources.download, path, record))
        damage, is_seen_by_all = _damage(ranks, Path(path), record)
        if vital := [text for text, is_vital in damage if is_vital]:
            reasons[record["name"]] = f"is damaged: {vital[0]}"
            left.sort(key=lambda each: not each[1]["is_abandoned"])
            continue
        for passed, reason in reasons.items():
            warn(f"passing over {passed}, which {reason}")
        if reasons and record["is_abandoned"]:
            warn(f"resuming from {record['name']}, although the run has gone back from there")
        for text, _ in damage:
            warn(f"in {record.get('url', path)}, {text}. Resuming does not read that file")
        return Choice(Path(path), record, is_seen_by_all)
    if not candidates:
        return None
    told = "; ".join(f"{passed} {reason}" for passed, reason in list(reasons.items())[:5])
    if needs_state and "has no resume state" in reasons.values():
        told += ". Save with state=, or take the weights alone with weights_only=True"
    raise CheckpointError(
        f"nothing in {ranks.ask_first(lambda: sources.shown)} can be resumed: {told}"
    )


def warn(message: str) -> None:
    warnings.warn(f"weightsync: {message}", RuntimeWarning, stacklevel=4)
