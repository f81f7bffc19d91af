"""Finds the checkpoint to resume from."""

import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from weightsync import _native
from weightsync._checkpoints.ranks import Ranks
from weightsync._errors import CheckpointError

_ADAPTER_FILE = "adapter_model.safetensors"


class Choice(NamedTuple):
    path: Path
    record: dict[str, Any]  # as text_of in binding/checkpoints.cc has it
    is_seen_by_all: bool
    is_newest: bool  # and not one that the user has picked


def _listed(folder: Path) -> list[tuple[str, dict[str, Any]]]:
    found = _native.list_checkpoints(os.fsencode(folder))
    return [(os.fsdecode(path), json.loads(record)) for path, record in found]


def _candidates(folder: Path, name: str | None) -> list[tuple[str, dict[str, Any]]]:
    if folder.is_file():
        raise CheckpointError(f"{folder} is a file. Pass the folder that holds it")
    found = _listed(folder)
    if name not in (None, "latest"):
        names = ", ".join(record["name"] for _, record in found[-10:]) or "none"
        found = [each for each in found if each[1]["name"] == name]
        if not found:
            raise CheckpointError(f"{folder} has no checkpoint named {name!r}. It has {names}")
    if not found and folder.is_dir():
        patterns = ("*.safetensors", "*/*.safetensors", "*/.metadata", "pytorch_model*.bin")
        seen = (path for pattern in patterns for path in folder.glob(pattern))
        if other := next((p for p in seen if ".weightsync-" not in p.parent.name), None):
            raise CheckpointError(
                f"{other.parent} is not a checkpoint of weightsync's, and has no resume state. "
                + (
                    "To take its weights, pass that folder with weights_only=True"
                    if other.suffix == ".safetensors"
                    else "To take its weights, run `weightsync convert` on it first"
                )
            )
    return found


def _damage(ranks: Ranks, path: Path, record: dict[str, Any]) -> tuple[list[Any], bool]:
    """Collective. The ranks that see the checkpoint each hash a part of it."""

    def sees() -> bool:
        return ranks.rank == 0 or any(
            each.get("version_id") == record["version_id"] for _, each in _listed(path)
        )

    seeing = [rank for rank, does in enumerate(ranks.poll(sees)) if does]

    def inspect() -> Any:
        if ranks.rank not in seeing:
            return []
        part = seeing.index(ranks.rank)
        return json.loads(_native.damage_in(os.fsencode(path), part, len(seeing)))

    return [each for found in ranks.poll(inspect) for each in found], len(seeing) == ranks.size


def choose_foreign(ranks: Ranks, folder: Path, prefers_adapter: bool) -> Choice | None:
    """Collective. The folder itself, as step 0, if transformers, diffusers or PEFT has saved it."""

    def sizes_in(path: Path) -> dict[str, int]:
        return {file.name: file.stat().st_size for file in path.glob("*.safetensors")}

    path, sizes = ranks.ask_first(
        lambda: (str(folder), sizes_in(folder) if folder.is_dir() and not _listed(folder) else {})
    )
    if not sizes:
        return None
    record: dict[str, Any] = {"step": 0, "export": "model", "has_state": False, "files": []}
    if _ADAPTER_FILE in sizes and (prefers_adapter or len(sizes) == 1):
        record |= {"export": "adapter", "file": _ADAPTER_FILE}
    return Choice(Path(path), record, all(ranks.poll(lambda: sizes_in(Path(path)) == sizes)), False)


def choose(ranks: Ranks, folder: Path, name: str | None, needs_state: bool) -> Choice | None:
    """Collective. Only rank 0's folder and name count."""
    candidates = ranks.ask_first(lambda: _candidates(folder, name))
    reasons: dict[str, str] = {}
    for path, record in reversed(candidates):
        if record["has_newer_format"]:
            raise CheckpointError(record["fault"])
        if "fault" in record:
            reasons[record["name"]] = f"is damaged: {record['fault']}"
            continue
        if needs_state and not record["can_resume"]:
            reasons[record["name"]] = "has no resume state"
            continue
        damage, is_seen_by_all = _damage(ranks, Path(path), record)
        if vital := [text for text, is_vital in damage if is_vital]:
            reasons[record["name"]] = f"is damaged: {vital[0]}"
            continue
        for passed, reason in reasons.items():
            warn(f"passing over {passed}, which {reason}")
        for text, _ in damage:
            warn(f"in {path}, {text}. Resuming does not read that file")
        is_picked = name not in (None, "latest") or (
            Path(path) == folder and folder.name != "latest"
        )
        return Choice(Path(path), record, is_seen_by_all, not is_picked)
    if not candidates:
        return None
    told = "; ".join(f"{passed} {reason}" for passed, reason in list(reasons.items())[:5])
    if needs_state and "has no resume state" in reasons.values():
        told += ". Save with state=, or take the weights alone with weights_only=True"
    raise CheckpointError(f"nothing in {Path(candidates[0][0]).parent} can be resumed: {told}")


def warn(message: str) -> None:
    warnings.warn(f"weightsync: {message}", RuntimeWarning, stacklevel=4)
