"""Reads a checkpoint's tensors, on ranks that may not see its folder."""

import collections
import contextlib
import functools
import json
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from weightsync import _native
from weightsync._checkpoints.choice import Choice
from weightsync._checkpoints.ranks import Ranks
from weightsync._checkpoints.state import places, values
from weightsync._checkpoints.state.places import Place
from weightsync._engine.loaders import memory_of, tensors_in
from weightsync._errors import CheckpointError
from weightsync._model.tensors import DTYPES

Pieces = list[tuple[Place, torch.Tensor]]
_EXPORT = ""  # in place of a file's name
_WINDOW = 32 << 20


class Known(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    files: dict[Place, str]  # for each distinct piece, the nearest that has it


class Mapped:
    """Tensors that lie in their files' pages, and are copied only where they are written to."""

    def __init__(self, found: list[Any]) -> None:
        self._found = {name: each for each in found for name in each[0][0]}
        self.infos = {name: each[0][1:3] for name, each in self._found.items()}
        self._memories: dict[int, Any] = {}

    def __getitem__(self, name: str) -> torch.Tensor:
        info, offset, pages = self._found[name]
        if pages.address not in self._memories:
            self._memories[pages.address] = memory_of(pages)
        return tensors_in(self._memories[pages.address], [info], [offset])[0]

    def forget(self) -> None:
        """Drops the pages from this process's memory, and with them any writes."""
        for memory in self._memories.values():
            memory.pages.forget()


class Stored:
    """Its resume state, or else its export. The constructor and `load` are collective."""

    def __init__(self, ranks: Ranks, choice: Choice, of_state: bool) -> None:
        self._ranks, self._path = ranks, choice.path
        self._export_file = choice.record.get("file")  # if the folder does not tell
        self._is_relayed = not choice.is_seen_by_all
        self._files: dict[str, Mapped] = {}
        self._wants: dict[str, list[tuple[list[Place], Callable[[Pieces], None]]]] = {}
        self.keeps_pages = False
        names = [name for name in choice.record["files"] if name.startswith("resume/")]
        contents = self._everywhere(lambda: self._contents(names if of_state else [_EXPORT]))
        count = contents["resume/rank-0.json"]["ranks"] if of_state else 0
        self.documents = [contents[f"resume/rank-{rank}.json"] for rank in range(count)]
        self.has_same_ranks = count == ranks.size
        self.own = ranks.rank if self.has_same_ranks else 0
        self.random = contents.get(f"resume/random-{self.own}.json")
        self.ties = {name: tie for each in self.documents for name, tie in each["ties"].items()}
        self._infos = {file: each for file, each in contents.items() if not file.endswith(".json")}
        self.catalog = self._catalog()
        self._of_values: dict[int, dict[str, torch.Tensor]] = {}

    def _everywhere(self, read: Callable[[], Any]) -> Any:
        if self._is_relayed:
            return self._ranks.ask_first(read)
        results: list[Any] = []
        self._ranks.poll(lambda: results.append(read()))
        return results[0]

    def _contents(self, names: list[str]) -> dict[str, Any]:
        contents = {}
        for name in names:
            path = self._path / (name or self._export_file or "")
            if name.endswith(".json"):
                contents[name] = json.loads(path.read_bytes())
            else:
                read = _native.map_folder if path == self._path else _native.map_file
                self._files[name] = Mapped(read(os.fsencode(path)))
                contents[name] = self._files[name].infos
        return contents

    def nearest(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each saved rank's document, and this rank's own first."""
        return iter(sorted(enumerate(self.documents), key=lambda each: each[0] != self.own))

    def _catalog(self) -> dict[str, Known]:
        found = [
            (False, _EXPORT, name, places.whole(shape))
            for name, (shape, _) in self._infos.get(_EXPORT, {}).items()
        ]
        for rank, document in self.nearest():
            for kind in ("base", "weights", "buffers", "optimizer"):
                file, placed = f"resume/{kind}-{rank}.safetensors", document["places"]
                replicas = self.documents[self.own]["replicas"].get(kind, [[self.own]] * 2)
                for name, (shape, _) in self._infos.get(file, {}).items():
                    place = (
                        places.place_from(placed[name]) if name in placed else places.whole(shape)
                    )
                    found.append((rank not in replicas[not place.is_whole], file, name, place))
        catalog: dict[str, Known] = {}
        for _, file, name, place in sorted(found, key=lambda each: each[0]):
            dtype = DTYPES[self._infos[file][name][1]]
            known = catalog.setdefault(name, Known(place.shape, dtype, {}))
            if known.shape == place.shape:
                known.files.setdefault(place, file)
        return catalog

    def fetch_values(self) -> None:
        """Collective, and before `decode`."""
        for rank in range(len(self.documents)):
            file = f"resume/rank-{rank}.safetensors"
            tensors = ((name, self._read(file, name)) for name in self._infos.get(file, ()))
            is_needed = rank == self.own or not (self.has_same_ranks and self._is_relayed)
            self._of_values[rank] = {name: tensor for name, tensor in tensors if is_needed}

    def sidecar(self, name: str) -> dict[str, Any]:
        """Collective. It is empty if the file is not there, or has been edited into nonsense."""

        def read() -> Any:
            with contextlib.suppress(OSError, ValueError, RecursionError):
                return json.loads((self._path / name).read_bytes())

        found = self._ranks.ask_first(read)
        return found if isinstance(found, dict) else {}

    def decode(self, value: Any, rank: int) -> Any:
        return values.decode(value, self._of_values[rank])

    def want(self, name: str, target: torch.Tensor, place: Place) -> None:
        if place.count:
            self.want_pieces(name, place, functools.partial(places.fill, target, place))

    def want_pieces(self, name: str, place: Place, take: Callable[[Pieces], None]) -> None:
        saved = list(self.catalog[name].files)
        if sum(each.count for each in saved) < math.prod(place.shape):
            raise CheckpointError(f"only a part of {name} was saved. Did group= hold all ranks?")
        needed = [place] if place in saved else list(filter(place.may_overlap, saved))
        self._wants.setdefault(name, []).append((needed, take))

    def _read(self, file: str, name: str) -> torch.Tensor:
        if self._is_relayed and self._ranks.rank > 0:
            shape, dtype = self._infos[file][name]
            tensor = torch.empty(shape, dtype=DTYPES[dtype], device="cpu")
        else:
            tensor = self._files[file][name]
        if self._is_relayed:
            self._ranks.from_first(tensor)
        return tensor

    def load(self) -> None:
        needs = {
            name: [self.catalog[name].files[place] for needed, _ in wants for place in needed]
            for name, wants in self._wants.items()
        }
        order: dict[str, dict[str, None]] = collections.defaultdict(dict)
        for each in self._ranks.poll(lambda: needs) if self._is_relayed else [needs]:
            for name, files in each.items():
                order[name] |= dict.fromkeys(files)
        self._ranks.poll(lambda: self._hand_out(order))

    def _hand_out(self, order: dict[str, dict[str, None]]) -> None:
        failure, unforgotten = None, 0
        for name, files in order.items():
            tensors = {file: self._read(file, name) for file in files}
            try:
                for needed, take in self._wants.get(name, ()):
                    take([(place, tensors[self.catalog[name].files[place]]) for place in needed])
            except Exception as error:  # the other ranks still expect this one
                failure = failure or error
            unforgotten += sum(tensor.nbytes for tensor in tensors.values())
            if unforgotten > _WINDOW and not self.keeps_pages:
                unforgotten = 0
                for file in self._files.values():
                    file.forget()
        if failure:
            raise failure
