"""The public functions `resume` and `peek`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist

from weightsync._checkpoints import resumed
from weightsync._checkpoints.choice import ChosenCheckpoint, choose_foreign, use_newest, warn
from weightsync._checkpoints.options import Checkpoints, Folder
from weightsync._checkpoints.ranks import Ranks
from weightsync._checkpoints.resume import adapter_names, exports
from weightsync._checkpoints.resume.distributed import DistributedReader, choose_distributed
from weightsync._checkpoints.resume.weights import WeightLoader
from weightsync._checkpoints.sources import CheckpointSources
from weightsync._checkpoints.state import generators, optimizers
from weightsync._checkpoints.state.entries import Entries, call_entry
from weightsync._checkpoints.state.stored import CheckpointReader
from weightsync._errors import CheckpointError, Error, Mismatch, seconds
from weightsync._group import group_for
from weightsync._model.describe import Model

_TIMEOUT = 1800


@dataclasses.dataclass(frozen=True)
class Saved:
    """What `peek` reports about a checkpoint."""

    step: int
    path: Path | str
    """The checkpoint's folder, or its URL if it is not on this host."""
    state: dict[str, Any]
    """The plain values of rank 0's `state`."""
    epoch: float | None
    metrics: dict[str, float]


def peek(folder: Folder | Checkpoints, *, name: str | None = None) -> Saved | None:
    """Describes the checkpoint that `resume` would load. It needs no model, and no other rank."""
    ranks = Ranks(None)

    def describe(choice: ChosenCheckpoint) -> Saved:
        stored = CheckpointReader(ranks, choice, of_state=True)
        stored.fetch_values()
        values, metadata = stored.documents[0]["values"], choice.metadata
        state = {path: stored.decode(each, 0) for path, each in values.items()}
        path = metadata.get("url", choice.path)
        return Saved(metadata["step"], path, state, metadata["epoch"], metadata["metrics"])

    with CheckpointSources(folder, _TIMEOUT, may_write=False) as sources:
        return use_newest(ranks, sources, name, True, describe)


def resume(
    folder: Folder | Checkpoints,
    model: Model,
    *,
    state: MutableMapping[str, Any] | None = None,
    name: str | None = None,
    strict: bool = True,
    weights_only: bool | Literal["adapter"] = False,
    adapters: Mapping[str, str] | None = None,
    mapped: bool = False,
    group: dist.ProcessGroup | None = None,
    timeout: float = _TIMEOUT,
) -> int | None:
    """Loads the newest intact checkpoint into `model` and `state`, and returns its step.

    Returns None if neither the folder nor its upload has one. Every rank of `group` must call it.
    docs/checkpoints.md describes the options.
    """
    sources = CheckpointSources(folder, seconds("timeout", timeout), may_write=True)
    ranks = Ranks(group_for(group, float(timeout)))
    if weights_only not in (False, True, "adapter"):
        raise Error(f"weights_only must be True, False or 'adapter', not {weights_only!r}")
    adapter_names.check_option(adapters, weights_only)

    def load(choice: ChosenCheckpoint) -> ChosenCheckpoint:
        _ResumeCall(ranks, choice, strict, weights_only, mapped).run(model, state, adapters)
        return choice

    with sources, torch.inference_mode(False), torch.no_grad():
        choice = _choose_and_load(ranks, sources, name, weights_only, load)
    if choice is None:
        resumed.forget(sources.locations())
        return None
    if choice.is_distributed:  # the run that goes on from it is a new one
        resumed.forget(sources.locations())
    elif not weights_only:
        metadata = choice.metadata
        home = (sources.folder or metadata["home"]) if "url" in metadata else choice.path.parent
        resumed.remember(home, metadata)
    return int(choice.metadata["step"])


def _choose_and_load(
    ranks: Ranks,
    sources: CheckpointSources,
    name: str | None,
    weights_only: bool | str,
    load: Callable[[ChosenCheckpoint], ChosenCheckpoint],
) -> ChosenCheckpoint | None:
    """Collective. The folder may also be torch's, or with `weights_only` a Hugging Face folder."""
    folder = sources.folder
    if weights_only != "adapter" and (choice := choose_distributed(ranks, folder, name)):
        return load(choice)
    may_be_foreign = ranks.run_on_rank_zero(lambda: bool(weights_only) and name is None)
    choice = choose_foreign(ranks, folder, weights_only == "adapter") if may_be_foreign else None
    choice = load(choice) if choice else use_newest(ranks, sources, name, not weights_only, load)
    if choice is None and weights_only:
        is_absent = ranks.run_on_rank_zero(lambda: folder is not None and not folder.exists())
        cause = ", as it does not exist" if is_absent else ""
        raise CheckpointError(f"{sources.shown} has no checkpoint to take weights from{cause}")
    return choice


class _ResumeCall:
    """One call of `resume`, on one rank. `run` is collective, and has these phases:

    1. Inspect: list the tensors and objects of the model and of `state`.
    2. Plan: compare them with the checkpoint, request tensors from the reader, and queue all other
       changes in `_commits`.
    3. Load: read the requested tensors.
    4. Commit: apply the queued changes to optimizers, generators and other objects.

    Invariant: no rank changes a weight or any state until all ranks have finished planning.
    """

    def __init__(
        self,
        ranks: Ranks,
        choice: ChosenCheckpoint,
        strict: bool,
        weights_only: bool | str,
        mapped: bool,
    ) -> None:
        self._ranks, self._choice = ranks, choice
        self._strict, self._weights_only, self._mapped = strict, weights_only, mapped
        self._complaints: list[str] = []
        self._notes: list[str] = []
        self._commits: list[Any] = []
        # Maps the model's adapters to the saved adapters. Empty if their names are the same.
        self._adapter_sources: dict[str, str] = {}

    def _complain(self, text: str) -> None:
        if self._strict:
            raise Mismatch(
                f"cannot load {self._choice.shown}: {text}. Pass strict=False to load the rest"
            )
        self._complaints.append(text)

    def run(
        self,
        model: Model,
        state: MutableMapping[str, Any] | None,
        adapters: Mapping[str, str] | None,
    ) -> None:
        metadata, self._asked_adapters = self._choice.metadata, adapters
        self._state = None if self._weights_only else state
        has_adapter = any(self._ranks.run_on_all(functools.partial(self._inspect, model)))
        stored = (
            DistributedReader(self._ranks, self._choice, self._entries)
            if self._choice.is_distributed
            else CheckpointReader(self._ranks, self._choice, metadata["has_state"])
        )
        has_merged = metadata["export"] == "model" and any(d["adapters"] for d in stored.documents)
        if self._weights_only is True and has_merged and not has_adapter:
            stored = CheckpointReader(self._ranks, self._choice, of_state=False)
        stored.fetch_values()
        if not stored.documents:
            self._config = stored.sidecar("config.json")
            self._adapter_config = stored.sidecar("adapter_config.json")
        unused = self._ranks.run_on_all(functools.partial(self._plan, model, stored))
        for text in sorted(set.intersection(*map(set, unused))):
            self._complain(text)
        for text in self._notes + self._complaints[:3]:
            warn(text)
        if len(self._complaints) > 3:
            warn(f"{len(self._complaints) - 3} more things do not fit")
        stored.load()
        self._ranks.run_on_all(self._commit)

    def _inspect(self, model: Model) -> bool:
        """Lists what there is to restore. Returns whether this rank has an adapter."""
        state = {} if self._state is None else self._state
        for holdings in Entries(model, state).models.values():
            holdings.reshard()
        self._before, self._entries = Entries(model, state), Entries(model, state)
        self._commits += [each.renew for each in self._entries.master_copies.to_renew()]
        return any(each.is_adapter for each in self._entries.held())

    def _commit(self) -> None:
        for commit in self._commits:
            commit()

    def _plan(self, model: Model, stored: CheckpointReader) -> list[str]:
        """Returns a complaint for each saved item that this rank does not use.

        A complaint counts only if every rank makes it.
        """
        casts = bool(self._weights_only) or not self._strict
        loader = WeightLoader(stored, self._complain, casts, self._mapped)
        if not stored.documents:
            return self._plan_export(model, stored, loader)
        document, entries = stored.documents[stored.own], self._entries
        per_rank = set() if stored.has_same_ranks else entries.per_rank | set(document["per_rank"])
        entries.drop(per_rank)
        if self._weights_only:
            self._choose_adapters(document["settings"])
        self._compare_settings(document["settings"])
        for each in entries.non_persistent_buffers():
            loader.request_non_persistent(
                each, not self._complaints and self._weights_only != "adapter"
            )
        unused = self._plan_weights(stored, loader)
        if self._weights_only != "adapter":
            self._plan_others(stored)
        if self._state is not None:
            unused += self._plan_state(stored, per_rank)
        if not self._weights_only and stored.has_same_ranks:
            random = stored.decode(stored.random, stored.own)
            self._commits.append(functools.partial(generators.restore, random, entries.gpus()))
        elif not self._weights_only:
            how = f"by {len(stored.documents)} ranks, and there are {self._ranks.size} now"
            how = "by torch.distributed.checkpoint" if self._choice.is_distributed else how
            kept = ["the random number generators", *sorted(per_rank)]
            self._notes.append(
                f"{self._choice.shown} was saved {how}. So the run does not go on bit for bit, and "
                f"these stay as they are: {', '.join(kept)}"
            )
        return unused

    def _plan_export(
        self, model: Model, stored: CheckpointReader, loader: WeightLoader
    ) -> list[str]:
        kind, holdings = self._choice.metadata["export"], self._entries.models[""]
        if kind == "model" and (self._weights_only == "adapter" or self._asked_adapters):
            raise Mismatch(f"{self._choice.shown} has only merged weights, and no adapter")
        settings = exports.adapter_settings(self._adapter_config)
        if kind == "adapter":
            active = adapter_names.active_in(holdings)
            self._adapter_sources = (
                {active: "default"} if active else {}
            )  # a saved adapter has no name
            if self._asked_adapters:
                self._choose_adapters({"adapter.default.r": None})
        self._compare_settings(settings)
        for each in self._entries.non_persistent_buffers():
            loader.request_non_persistent(each, is_alike=False)
        if kind == "trainable":
            exports.request_trainable(holdings, stored, loader)
        elif kind == "adapter":
            target = next(iter(self._adapter_sources)) if self._asked_adapters else None
            exports.request_adapter(model, target, holdings, stored, loader)
        else:
            exports.request_model(model, self._config, holdings, stored, loader, self._complain)
        return [f"the model has no {name}" for name in stored.catalog.keys() - loader.used]

    def _choose_adapters(self, saved: dict[str, Any]) -> None:
        self._adapter_sources = adapter_names.sources_for(
            self._entries.models[""], self._entries.settings(), saved, self._asked_adapters
        )

    def _compare_settings(self, saved: dict[str, Any]) -> None:
        for key, value in self._entries.settings().items():
            old = saved.get(adapter_names.saved_setting(key, self._adapter_sources), value)
            if old != value:
                self._complain(f"{key} is {value!r}, and was saved as {old!r}")

    def _plan_weights(self, stored: CheckpointReader, loader: WeightLoader) -> list[str]:
        adapters = {name for each in stored.documents for name in each["adapters"]}
        # Quantised layers return some of their tensors as copies, which cannot be loaded into. A
        # copy shows by having another address in each listing.
        places = {each.name: each.shard.local.data_ptr() for each in self._before.held()}
        held = self._entries.held()
        copies = {each.name for each in held if places[each.name] != each.shard.local.data_ptr()}
        held = adapter_names.under_saved_names(held, self._adapter_sources)
        expected = {name for name in stored.catalog if ":" not in name}
        for path in self._entries.models:
            expected |= {name for name in stored.catalog if name.startswith(f"{path}:")}
        expected -= {name for each in stored.documents for name in each["passing"]}
        if self._weights_only:
            # Ignore adapters that only one side has, unless then no saved adapter would be loaded.
            held = [each for each in held if not each.is_adapter or each.name in adapters]
            if self._weights_only == "adapter":
                files = {name: known.files.values() for name, known in stored.catalog.items()}
                expected = {n for n in expected if any("/weights-" in file for file in files[n])}
                held = [each for each in held if each.name in expected]
                if not adapters:
                    raise Mismatch(f"{self._choice.shown} has no adapter")
            owners = {adapter_names.adapter_in(each.name) for each in held if each.is_adapter}
            if owners:
                expected -= {
                    name for name in adapters if adapter_names.adapter_in(name) not in owners
                }
        for each in held:
            if each.name in copies:
                loader.require_equal(each)
        loader.request_all(held, lambda each: each.name)
        return [f"the model has no {name}" for name in expected - loader.used]

    def _plan_others(self, stored: CheckpointReader) -> None:
        document = stored.documents[stored.own]
        for path, entry in self._entries.others.items():
            saved = document["objects" if entry.is_object else "values"]
            if entry.is_optional and (self._weights_only or path not in saved):
                continue
            if path in saved:
                value = stored.decode(saved[path], stored.own)
                if entry.mismatch and (mismatch := entry.mismatch(value)):
                    self._complain(f"state[{path!r}] {mismatch}")
                self._commits.append(functools.partial(call_entry, path, entry.set, value))
            elif path in document["objects"]:
                self._complain(
                    f"state[{path!r}] was saved from an object. Pass such an object to load it into"
                )
            elif inner := [each for each in document["values"] if each.startswith(f"{path}/")]:
                self._complain(
                    f"state[{path!r}] was saved with objects in it, as in {inner[0]!r}. They are "
                    "restored in place, so put such objects there first"
                )
            elif stored.has_same_ranks or not entry.is_of_a_module:
                self._complain(f"state[{path!r}] was not saved")

    def _plan_state(self, stored: CheckpointReader, per_rank: set[str]) -> list[str]:
        entries, unused = self._entries, []
        members = entries.members()
        for path, optimizer in entries.optimizers.items():
            if not any(path in each["optimizers"] for each in stored.documents):
                self._complain(f"state[{path!r}] was not saved")
                continue
            restorer = optimizers.OptimizerRestorer(
                path, optimizer, members, stored, self._complain
            )
            unused += [f"{path} has no {name}" for name in restorer.unused]
            self._commits.append(restorer.commit)
        document = stored.documents[stored.own]
        taken = {*per_rank, *entries.others}
        for path, each in document["values"].items():
            within, _, key = path.rpartition("/")
            if path in taken:
                continue
            if within not in entries.dicts:
                if path.partition("/")[0] in entries.dicts[""]:
                    self._complain(f"state has no place for the saved {path}")
            elif key not in entries.dicts[within]:
                value = stored.decode(each, stored.own)
                self._commits.append(
                    functools.partial(entries.dicts[within].__setitem__, key, value)
                )
        saved = {*document["objects"], *document["optimizers"]}
        saved |= {name.partition(":")[0] for name in stored.catalog if ":" in name}
        if left := sorted(
            saved - {*per_rank, *entries.others, *entries.optimizers, *entries.models}
        ):
            self._notes.append(f"state lacks {', '.join(left)}, which the checkpoint has")
        return unused
