"""Presents a torch.distributed.checkpoint folder as resume state.

Such a folder has whichever keys its trainer chose. So the reader looks for the model, and for each
entry of `state`, by name.
"""

import collections
import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from weightsync._checkpoints.choice import ChosenCheckpoint
from weightsync._checkpoints.pickled import selection
from weightsync._checkpoints.pickled.distributed import DistributedFolder
from weightsync._checkpoints.pickled.inert import Stub
from weightsync._checkpoints.ranks import Ranks
from weightsync._checkpoints.state import optimizers, places
from weightsync._checkpoints.state.entries import Entries, call_entry
from weightsync._checkpoints.state.holdings import Holdings
from weightsync._checkpoints.state.places import ShardPlace
from weightsync._checkpoints.state.stored import CheckpointReader, OnLoaded, SavedTensor
from weightsync._checkpoints.state.values import Encoder
from weightsync._errors import CheckpointError, Mismatch

_OF_A_GROUP = re.compile(r"(^|\.)param_groups\.")
_STEPS = ("step", "global_step")
_STEP_IN_A_NAME = re.compile(r"(?i)(?:^|step|iter|checkpoint)[-_=]?(\d{1,18})$")
_TELLS_THE_CLASS = {"betas", "momentum", "alpha"}


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except Mismatch:
        raise
    except Exception as error:  # a damaged pickle may fail in any way
        raise CheckpointError(f"cannot load {folder}: {error}") from error


def _optimizers_in(folder: DistributedFolder) -> list[str]:
    """Returns the prefix of each optimizer's entries."""
    found = (_OF_A_GROUP.search(name) for name in folder.keys)
    return sorted({each.string[: each.end(1)] for each in found if each})


def _prefixes_of_optimizers(folder: DistributedFolder) -> tuple[str, ...]:
    return tuple(o + kind for o in _optimizers_in(folder) for kind in ("state.", "param_groups."))


def _step_of(path: Path) -> int:
    """Takes a saved step, or else the number in the folder's name, or else an optimizer's step."""
    folder = DistributedFolder(path)
    owners = _prefixes_of_optimizers(folder)
    steps = [name for name in folder.keys if name.rpartition(".")[2] in _STEPS]
    steps = [name for name in steps if name not in folder.chunked or not folder.chunked[name].shape]
    own = [name for name in steps if not name.startswith(owners)]
    if not own and (number := _STEP_IN_A_NAME.search(path.resolve().name)):
        return int(number[1])
    for name in sorted(own or steps, key=len)[:1]:
        return int(folder.read(name) if name in folder.chunked else folder.value(name))
    return 0


def choose_distributed(
    ranks: Ranks, folder: Path | None, name: str | None
) -> ChosenCheckpoint | None:
    """Collective. Returns `folder`, or its subfolder `name`, if torch has saved it."""

    def look() -> tuple[str, int] | None:
        path = folder and folder / (name or "")
        if not path or not (path / ".metadata").is_file():
            return None
        with _reading(path):
            return str(path), _step_of(path)

    if (found := ranks.run_on_rank_zero(look)) is None:
        return None
    metadata = {"step": found[1], "export": "none", "has_state": True}
    return ChosenCheckpoint(Path(found[0]), metadata, is_seen_by_all=True, is_distributed=True)


class DistributedReader(CheckpointReader):
    """Has one document, as if a single rank had saved all. Every rank must see the folder."""

    def __init__(self, ranks: Ranks, choice: ChosenCheckpoint, entries: Entries) -> None:
        self._ranks, self._path = ranks, choice.path
        self.has_same_ranks, self.own, self.ties, self.catalog = False, 0, {}, {}
        self._sources: dict[str, str] = {}  # the folder's name for each name in the catalog
        self._shard_requests: list[tuple[str, ShardPlace, OnLoaded]] = []
        self._encode = Encoder()
        self._value_tensors = {0: self._encode.tensors}
        ranks.run_on_all(lambda: self._open(entries))

    def _open(self, entries: Entries) -> None:
        with _reading(self._path):
            self._folder = folder = DistributedFolder(self._path)
            folder.require_whole()
            owners = _optimizers_in(folder)
            of_optimizers = _prefixes_of_optimizers(folder)
            self._names = selection.unwrapped({name: name for name in folder.keys})
            others = {n: own for n, own in self._names.items() if not n.startswith(of_optimizers)}
            for path, holdings in entries.models.items():
                self._add_model(path, holdings, entries, others)
            document: dict[str, Any] = {
                "settings": entries.settings(),
                "adapters": [each.name for each in entries.held() if each.is_adapter],
                **{key: [] for key in ("per_rank", "passing")},
                **{key: {} for key in ("optimizers", "objects", "values")},
            }
            for path in entries.optimizers:
                named = [each for each in owners if _ends_with(each[:-1], path)]
                is_only = len(owners) == len(entries.optimizers) == 1
                if len(found := owners if is_only else named) == 1:
                    document["optimizers"][path] = self._optimizer(path, found[0], entries)
            for path, entry in entries.others.items():
                for value in self._values_at(path, list(others.values())):
                    if not entry.is_data_loader:  # whose state dict would start its workers
                        value = _shaped_like(call_entry(path, entry.get), value)
                    kind = "objects" if entry.is_object else "values"
                    document[kind][path] = self._encode(value, f"state[{path!r}]")
            self.documents = [document]

    def _add(self, name: str, source: str) -> None:
        shape, dtype, _ = self._folder.chunked[source]
        self.catalog[name], self._sources[name] = SavedTensor(shape, dtype, {}), source

    def _add_model(
        self, path: str, holdings: Holdings, entries: Entries, names: dict[str, str]
    ) -> None:
        """A module of `state` must be under its own key. The model may be under any other."""
        own = f"{path}:" if path else ""
        wanted = {each.peft_name.removeprefix(own): each.name for each in holdings.held}
        rivals = [each.replace("/", ".") for each in entries.models if each]

        def is_its(name: str) -> bool:
            within = [each for each in rivals if f".{each}." in f".{name}."]
            return path.replace("/", ".") in within if path else not within

        tensors = {n: s for n, s in names.items() if s in self._folder.chunked and is_its(n)}
        if list(wanted) == [""]:  # a parameter by itself
            tensors = {f"{name}.": source for name, source in tensors.items()}
        key = selection.key_for(wanted, tensors, "Put the other one in state, under its key")
        for name, source in tensors.items():
            rest = name.removeprefix(key)
            if name.startswith(key) and (
                key or rest in wanted or "." in self._folder.keys[source][0]
            ):
                self._add(wanted.get(rest, own + rest), source)
        firsts: dict[object, str] = {}
        for each in holdings.held:
            if each.name in self.catalog:
                first = firsts.setdefault(each.shard.identity, each.name)
                if first != each.name:
                    self._tie(each.name, first)

    def _tie(self, name: str, first: str) -> None:
        """torch saves a tied tensor under each name. One row tells whether it was tied."""
        rows = (self._folder.read(self._sources[each], range(1)) for each in (name, first))
        if not torch.equal(*rows):
            raise Mismatch(f"the model ties {name} to {first}, and {self._path} does not")
        self.ties[name] = first
        del self.catalog[name]

    def _plain(self, source: str) -> Any:
        if source in self._folder.chunked:
            return self._folder.read(source)
        return _without_stubs(self._folder.value(source), source)

    def _values_at(self, path: str, sources: list[str]) -> Iterator[Any]:
        """Yields the value, or the nested dict, whose keys end as `path` does, if there is one."""
        keys = self._folder.keys
        found: dict[tuple[Any, ...], list[str]] = {}
        for source in sources:
            for length in range(1, len(keys[source]) + 1):
                if _ends_with(".".join(map(str, keys[source][:length])), path):
                    found.setdefault(keys[source][:length], []).append(source)
        shallowest = [each for each in found if len(each) == min(map(len, found))]
        if len(shallowest) == 1:
            depth = len(shallowest[0])
            yield _nested({keys[each][depth:]: self._plain(each) for each in found[shallowest[0]]})

    def _optimizer(self, path: str, owner: str, entries: Entries) -> dict[str, Any]:
        """Reads what torch's get_optimizer_state_dict gives, flattened or not."""
        names = {each.peft_name.rpartition(":")[2]: each.name for each in reversed(entries.held())}
        names |= {each.peft_name: each.name for each in entries.models[""].held}
        groups: dict[str, dict[str, Any]] = {}
        states: dict[str, dict[str, Any]] = {}
        for name, source in self._names.items():
            kind, _, rest = name.removeprefix(owner).partition(".")
            item, _, key = rest.rpartition(".")
            if not name.startswith(owner) or kind not in ("state", "param_groups"):
                continue
            parameter = names.get(item, item)
            parameter = self.ties.get(parameter, parameter)
            if kind == "param_groups":
                groups.setdefault(item, {"params": [item]})[key] = self._plain(source)
            elif source in self._folder.chunked and self._folder.chunked[source].shape:
                self._add_moment(f"{path}:{parameter}:{key}", parameter, source)
                states.setdefault(parameter, {})[key] = {"pieces": "beside"}
            else:
                value = self._encode(self._plain(source), name)
                states.setdefault(parameter, {})[key] = {"value": value}
        inner = optimizers.unwrapped(path, entries.optimizers[path], entries.members()).inner
        listed = []
        for group in groups.values():
            if _TELLS_THE_CLASS & (group.keys() ^ inner.param_groups[0].keys()):
                raise Mismatch(f"{path} is a {type(inner).__name__}, and was saved as another kind")
            group.pop("param_names", None)
            own = selection.unwrapped(dict.fromkeys(map(str, group.pop("params"))))
            settings = self._encode(dict(sorted(group.items())), path)
            known = (names.get(each, each) for each in own)
            listed.append({"params": [self.ties.get(n, n) for n in known], "settings": settings})
        kind = type(inner).__name__
        return {"class": kind, "groups": listed, "state": states, "common": {}, "extras": {}}

    def _add_moment(self, name: str, parameter: str, source: str) -> None:
        self._add(name, source)
        if parameter in self.catalog and self.catalog[parameter].shape != self.catalog[name].shape:
            raise Mismatch(f"{source} does not have an element for each of its parameter's")

    def fetch_values(self) -> None:
        """The constructor has read them."""

    def request_shards(self, name: str, place: ShardPlace, on_loaded: OnLoaded) -> None:
        self._shard_requests.append((self._sources[name], place, on_loaded))

    def load(self) -> None:
        self._ranks.run_on_all(self._load_rows)

    def _load_rows(self) -> None:
        for source, place, on_loaded in self._shard_requests:
            rows = places.rows_of(place) if place.shape and place.count else None
            with _reading(self._path):
                tensor = self._folder.read(source, rows)
            first = rows.start * math.prod(place.shape[1:]) if rows else 0
            on_loaded([(ShardPlace(place.shape, first, tensor.numel()), tensor)])


def _ends_with(name: str, path: str) -> bool:
    return f".{name}".endswith(f".{path.replace('/', '.')}")


def _nested(flat: dict[tuple[Any, ...], Any]) -> Any:
    """Undoes torch's flattening, in which an int is an index into a list."""
    if () in flat:
        return flat[()]
    inner: dict[Any, dict[tuple[Any, ...], Any]] = {}
    for keys, value in flat.items():
        inner.setdefault(keys[0], {})[keys[1:]] = value
    if all(type(key) is int for key in inner):
        return [_nested(inner[i]) if i in inner else {} for i in range(max(inner) + 1)]
    return {key: _nested(each) for key, each in inner.items()}


def _is_hollow(value: Any) -> bool:
    """Whether it has only empty dicts, of which torch saves nothing."""
    if isinstance(value, dict):
        return all(map(_is_hollow, value.values()))
    return isinstance(value, list) and bool(value) and all(map(_is_hollow, value))


def _shaped_like(live: Any, saved: Any) -> Any:
    """Takes what torch's flattening loses from the live value, as torch's own load does.

    That is the type of each dict and of its keys, and the dicts that are empty.
    """
    if isinstance(live, list) and isinstance(saved, list):
        rest = itertools.takewhile(_is_hollow, live[len(saved) :])
        return [*map(_shaped_like, live, saved), *saved[len(live) :], *rest]
    if not (isinstance(live, dict) and isinstance(saved, dict)):
        return saved
    keys = {str(key): key for key in live}
    if live and all(type(key) is int for key in live):
        keys |= {key: int(key) for key in saved if re.fullmatch(r"-?[0-9]+", str(key))}
    made = {key: each for key, each in live.items() if _is_hollow(each)}
    for text, each in saved.items():
        key = keys.get(text, text)
        made[key] = _shaped_like(live.get(key), each)
    return collections.Counter(made) if isinstance(live, collections.Counter) else made


def _without_stubs(value: Any, name: str) -> Any:
    if isinstance(value, Stub | type):
        raise Mismatch(
            f"{name} is a pickled object, and weightsync runs no code from a checkpoint. Leave it "
            "out of state, and load it with torch"
        )
    if isinstance(value, dict):
        return {key: _without_stubs(each, name) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_without_stubs(each, name) for each in value)
    return value
