"""Reads a checkpoint's tensors, even on ranks that cannot see its folder."""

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
from weightsync._checkpoints.choice import ChosenCheckpoint, warn_of_changes
from weightsync._checkpoints.ranks import Ranks
from weightsync._checkpoints.state import places, values
from weightsync._checkpoints.state.places import ShardPlace, place_from
from weightsync._engine.pages import memory_of, tensors_in
from weightsync._errors import CheckpointError
from weightsync._model.tensors import DTYPES

LoadedShards = list[tuple[ShardPlace, torch.Tensor]]
OnLoaded = Callable[[LoadedShards], None]
_EXPORT = ""  # stands for the export where a file's name is expected
_WINDOW = 32 << 20  # the bytes to read before mapped pages are dropped


class SavedTensor(NamedTuple):
    """A saved tensor, and the files that hold its shards."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # The file to read each distinct shard from. This rank's own or a replica's is preferred.
    files: dict[ShardPlace, str]


class MappedTensors:
    """Tensors that are memory-mapped from files. A page is copied only when it is written to."""

    def __init__(self, found: list[tuple[_native.TensorInfo, int, _native.Pages]]) -> None:
        self._found = {name: each for each in found for name in each[0].names}
        self.infos = {name: (info.shape, info.dtype) for name, (info, *_) in self._found.items()}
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


class CheckpointReader:
    """Reads a checkpoint's resume state or, if `of_state` is false, its export.

    Use it in this order:

    1. The constructor reads each rank's rank-N.json into `documents`, and builds `catalog`.
    2. `fetch_values` reads the tensors that `decode` needs.
    3. `request` and `request_shards` register what this rank needs, and read nothing.
    4. `load` reads the requested tensors.

    All but step 3 are collective. If any rank cannot see the folder, rank 0 reads each tensor and
    broadcasts it, so all ranks must read the same tensors in the same order. From a URL, that is so
    only for the files that all ranks need. Each rank downloads its other files by itself.
    """

    def __init__(self, ranks: Ranks, choice: ChosenCheckpoint, of_state: bool) -> None:
        self._ranks, self._path = ranks, choice.path
        self._export_file = choice.metadata.get("file")  # set if only one file is to be read
        self._is_broadcast = not choice.is_seen_by_all
        self._files: dict[str, MappedTensors] = {}
        self._requests: dict[str, list[tuple[list[ShardPlace], OnLoaded]]] = {}
        self.keeps_pages = False
        self._download = choice.download if of_state else None
        self._own_files: set[str] = set()  # which this rank has downloaded for itself
        if self._download:
            self._download.fetch_outline()
        elif choice.download:
            warn_of_changes(choice, choice.download.fetch_export())
        names = [name for name in choice.metadata["files"] if name.startswith("resume/")]
        contents = self._everywhere(lambda: self._contents(names if of_state else [_EXPORT]))
        count = contents["resume/rank-0.json"]["ranks"] if of_state else 0
        self.documents = [contents[f"resume/rank-{rank}.json"] for rank in range(count)]
        self.has_same_ranks = count == ranks.size
        self.own = ranks.rank if self.has_same_ranks else 0
        self.random = contents.get(f"resume/random-{self.own}.json")
        self.ties = {name: tie for each in self.documents for name, tie in each["ties"].items()}
        self._infos = {file: each for file, each in contents.items() if not file.endswith(".json")}
        self.catalog = self._catalog()
        self._value_tensors: dict[int, dict[str, torch.Tensor]] = {}

    def _everywhere(self, read: Callable[[], Any]) -> Any:
        if self._is_broadcast:
            return self._ranks.run_on_rank_zero(read)
        results: list[Any] = []
        self._ranks.run_on_all(lambda: results.append(read()))
        return results[0]

    def _contents(self, names: list[str]) -> dict[str, Any]:
        contents = {}
        for name in names:
            path = self._path / (name or self._export_file or "")
            if name.endswith(".json"):
                contents[name] = json.loads(path.read_bytes())
            else:
                read = _native.map_folder if path == self._path else _native.map_file
                self._files[name] = MappedTensors(read(os.fsencode(path)))
                contents[name] = self._files[name].infos
        return contents

    def nearest(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields each saved rank's number and rank-N.json, with this rank's own first."""
        return iter(sorted(enumerate(self.documents), key=lambda each: each[0] != self.own))

    def _catalog(self) -> dict[str, SavedTensor]:
        found = [
            (False, _EXPORT, name, places.whole(shape))
            for name, (shape, _) in self._infos.get(_EXPORT, {}).items()
        ]
        for rank, document in self.nearest():
            for kind in ("base", "weights", "buffers", "optimizer"):
                file, placed = f"resume/{kind}-{rank}.safetensors", document["places"]
                replicas = self.documents[self.own]["replicas"].get(kind, [[self.own]] * 2)
                for name, (shape, _) in self._infos.get(file, {}).items():
                    place = place_from(placed[name]) if name in placed else places.whole(shape)
                    found.append((rank not in replicas[not place.is_whole], file, name, place))
        catalog: dict[str, SavedTensor] = {}
        for _, file, name, place in sorted(found, key=lambda each: each[0]):
            dtype = DTYPES[self._infos[file][name][1]]
            known = catalog.setdefault(name, SavedTensor(place.shape, dtype, {}))
            if known.shape == place.shape:
                known.files.setdefault(place, file)
        return catalog

    def fetch_values(self) -> None:
        """Collective. Reads the tensors inside saved values. Call it before `decode`."""
        for rank in range(len(self.documents)):
            file = f"resume/rank-{rank}.safetensors"
            tensors = ((name, self._read(file, name)) for name in self._infos.get(file, ()))
            is_needed = rank == self.own or not (self.has_same_ranks and self._is_broadcast)
            self._value_tensors[rank] = {name: tensor for name, tensor in tensors if is_needed}

    def sidecar(self, name: str) -> dict[str, Any]:
        """Collective. Reads a JSON file. Returns {} if it is missing or is not a JSON object."""

        def read() -> Any:
            with contextlib.suppress(OSError, ValueError, RecursionError):
                return json.loads((self._path / name).read_bytes())

        found = self._ranks.run_on_rank_zero(read)
        return found if isinstance(found, dict) else {}

    def decode(self, value: Any, rank: int) -> Any:
        return values.decode(value, self._value_tensors[rank])

    def request(self, name: str, target: torch.Tensor, place: ShardPlace) -> None:
        if place.count:
            self.request_shards(name, place, functools.partial(places.fill, target, place))

    def request_shards(self, name: str, place: ShardPlace, on_loaded: OnLoaded) -> None:
        """Makes `load` call `on_loaded` with the saved shards that overlap `place`."""
        saved = list(self.catalog[name].files)
        if sum(each.count for each in saved) < math.prod(place.shape):
            raise CheckpointError(f"only a part of {name} was saved. Did group= hold all ranks?")
        needed = [place] if place in saved else list(filter(place.may_overlap, saved))
        self._requests.setdefault(name, []).append((needed, on_loaded))

    def _read(self, file: str, name: str) -> torch.Tensor:
        is_broadcast = self._is_broadcast and file not in self._own_files
        if is_broadcast and self._ranks.rank > 0:
            shape, dtype = self._infos[file][name]
            tensor = torch.empty(shape, dtype=DTYPES[dtype], device="cpu")
        else:
            tensor = self._files[file][name]
        if is_broadcast:
            self._ranks.broadcast_from_rank_zero(tensor)
        return tensor

    def load(self) -> None:
        needs = {
            name: [self.catalog[name].files[place] for needed, _ in requests for place in needed]
            for name, requests in self._requests.items()
        }
        if self._download:
            self._download_for(needs)
        shared = {
            name: files
            for name, needed in needs.items()
            if (files := [file for file in needed if file not in self._own_files])
        }
        order: dict[str, dict[str, None]] = collections.defaultdict(dict)
        for each in [
            *(self._ranks.run_on_all(lambda: shared) if self._is_broadcast else ()),
            needs,
        ]:
            for name, files in each.items():
                order[name] |= dict.fromkeys(files)
        self._ranks.run_on_all(lambda: self._read_and_deliver(order))

    def _download_for(self, needs: dict[str, list[str]]) -> None:
        assert self._download is not None
        needed = {file for files in needs.values() for file in files}
        common = needed.intersection(*self._ranks.run_on_all(lambda: sorted(needed)))
        self._own_files = needed - common
        taken = needed if self._ranks.rank == 0 else self._own_files
        self._download.fetch(taken)
        self._ranks.run_on_all(lambda: len(self._contents(sorted(taken))))

    def _read_and_deliver(self, order: dict[str, dict[str, None]]) -> None:
        failure, resident_bytes = None, 0
        for name, files in order.items():
            tensors = {file: self._read(file, name) for file in files}
            try:
                for needed, on_loaded in self._requests.get(name, ()):
                    on_loaded([(each, tensors[self.catalog[name].files[each]]) for each in needed])
            except Exception as error:
                # Keep reading, because the other ranks expect this rank in each broadcast.
                failure = failure or error
            resident_bytes += sum(tensor.nbytes for tensor in tensors.values())
            if resident_bytes > _WINDOW and not self.keeps_pages:
                resident_bytes = 0
                for file in self._files.values():
                    file.forget()
        if failure:
            raise failure
