"""Captures this rank's resume state, for the C++ core to write. docs/formats.md lists the files."""

import collections
import hashlib
import json
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from weightsync import _native
from weightsync._checkpoints.ranks import Ranks
from weightsync._checkpoints.state import generators, optimizers
from weightsync._checkpoints.state.entries import Entries, call_entry
from weightsync._checkpoints.state.optimizers import NamedShard
from weightsync._checkpoints.state.places import place_of, whole
from weightsync._checkpoints.state.values import Encoder
from weightsync._model.tensors import UNKNOWN, view_of

# The kinds of file whose tensors are written only once, however many ranks hold a replica.
_DEDUPLICATED = ("base", "weights", "optimizer")
_ALIGNMENT = 64
# The most elements of a non-persistent buffer that is saved. Larger buffers are masks and caches.
_LARGEST_NON_PERSISTENT = 1 << 16


class _Lease(list[torch.Tensor]):
    """Keeps tensors alive. The core holds the lease for as long as it reads them."""


class _Buffer:
    """Host memory with a view for each tensor of one save."""

    def __init__(self, size: int) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.views: list[torch.Tensor] = []
        self.layout: list[tuple[torch.dtype, torch.Size]] = []
        self.lease: Callable[[], _Lease | None] = lambda: None


class _Staging:
    """Copies the state to host memory, so that training can go on while it is written.

    Fresh pages are slow to fill, and views slow to make, so a save reuses the buffer of a finished
    save. A buffer is in use for as long as its _Lease exists.
    """

    def __init__(self) -> None:
        self._pool: list[_Buffer] = []

    def copy(self, tensors: list[torch.Tensor]) -> _Lease:
        sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors]
        total, busy = sum(sizes), [each for each in self._pool if each.lease() is not None]
        fitting = [e for e in self._pool if e not in busy and total <= len(e.memory) <= 2 * total]
        # Free the idle buffers before a new one is allocated.
        self._pool = busy
        buffer = fitting[0] if fitting else _Buffer(total)
        layout = [(each.dtype, each.shape) for each in tensors]
        if layout != buffer.layout:
            parts = buffer.memory[:total].split(sizes) if sizes else ()
            buffer.views = [
                part[: each.nbytes].view(each.dtype).view(each.shape)
                for each, part in zip(tensors, parts, strict=True)
            ]
            buffer.layout = layout
        lease = _Lease([view.copy_(each) for view, each in zip(buffer.views, tensors, strict=True)])
        buffer.lease = weakref.ref(lease)
        self._pool.append(buffer)
        return lease

    def release(self) -> None:
        self._pool.clear()


class StateCapturer:
    """Turns a model and its training state into this rank's files under resume/."""

    def __init__(self, ranks: Ranks, hardlinks: _native.HardlinkIndex | None, copies: bool) -> None:
        self._ranks, self._hardlinks = ranks, hardlinks
        self._staging = _Staging() if copies else None
        self._checked: set[str] | None = None  # the keys of the last state that passed `check`

    def release(self) -> None:
        if self._staging:
            self._staging.release()

    def check(self, model: Any, state: Mapping[str, Any]) -> None:
        """Refuses state that could never be saved. Runs again only when the state's keys change."""
        if isinstance(state, Mapping) and set(state) == self._checked:
            return
        with torch.inference_mode(False), torch.no_grad():
            entries = Entries(model, state)
            # Asking a data loader for its state may start it, which draws random numbers.
            entries.drop({path for path, each in entries.others.items() if each.is_data_loader})
            _describe(entries, {}, collections.defaultdict(list))
        self._checked = set(state)

    def __call__(self, model: Any, state: Mapping[str, Any]) -> _native.ResumeFiles:
        """Collective. Returns this rank's files.

        1. Each rank lists its tensors by kind of file, and hashes their names and places.
        2. The ranks compare hashes and sampled values, to find which of them hold replicas.
        3. Ranks with replicas divide those tensors, so that each is written once.
        4. Each rank builds its JSON files, and copies its tensors to host memory if need be.
        """
        document: dict[str, Any] = {"ranks": self._ranks.size}
        shards: dict[str, list[NamedShard]] = {
            kind: [] for kind in (*_DEDUPLICATED, "buffers", "rank")
        }

        gpus: set[int] = set()

        def describe() -> list[str]:
            entries = Entries(model, state)
            entries.require_between_steps()
            gpus.update(entries.gpus())
            _describe(entries, document, shards)
            own = tuple(f"{path}:" for path in entries.per_rank)
            return [_hash(group, own, self._ranks.rank) for group in groups()]

        def groups() -> list[list[NamedShard]]:
            return [group for kind in _DEDUPLICATED for group in _whole_and_sharded(shards[kind])]

        with torch.inference_mode(False), torch.no_grad():
            hashes = self._ranks.run_on_all(describe)
            replicas = self._replicas(hashes, groups())
            document["replicas"] = {
                k: replicas[2 * i : 2 * i + 2] for i, k in enumerate(_DEDUPLICATED)
            }
            for kind, own in document["replicas"].items():
                shards[kind] = self._assigned_shards(kind, shards[kind], own)
            return self._files(document, shards, gpus)

    def _replicas(self, hashes: list[list[str]], groups: list[list[NamedShard]]) -> list[list[int]]:
        """Collective. For each group, returns the ranks that hold the same shards as this rank."""

        def alike(keys: list[Any], i: int) -> list[int]:
            return [rank for rank, key in enumerate(keys) if key[i] == keys[self._ranks.rank][i]]

        def with_samples() -> list[str]:
            own = enumerate(zip(hashes[self._ranks.rank], groups, strict=True))
            return [
                key + _sample(group) if len(alike(hashes, i)) > 1 else key
                for i, (key, group) in own
            ]

        keys = self._ranks.run_on_all(with_samples)
        return [alike(keys, i) if group else [] for i, group in enumerate(groups)]

    def _assigned_shards(
        self, kind: str, shards: list[NamedShard], replicas: list[list[int]]
    ) -> list[NamedShard]:
        """Returns the shards that this rank writes, balancing the bytes among the replicas."""
        assigned = []
        for group, ranks in zip(_whole_and_sharded(shards), replicas, strict=True):
            # Frozen weights go into one rank's file, so that the file is identical for any number
            # of replicas.
            loads = dict.fromkeys(ranks[:1] if kind == "base" else ranks, 0)
            for shard in group:
                lightest = min(loads, key=loads.__getitem__)
                loads[lightest] += shard[2].nbytes
                if lightest == self._ranks.rank:
                    assigned.append(shard)
        return assigned

    def _files(
        self, document: dict[str, Any], shards: dict[str, list[NamedShard]], gpus: set[int]
    ) -> _native.ResumeFiles:
        rank = self._ranks.rank
        everything = [shard for each in shards.values() for shard in each]
        document["places"] = {n: place for n, place, t in everything if place != whole(t.shape)}
        random = Encoder()(generators.of_this_process(gpus), "the random state")
        files = [
            _native.ResumeFile(f"rank-{rank}.json", json.dumps(document).encode()),
            _native.ResumeFile(f"random-{rank}.json", json.dumps(random).encode()),
        ]
        infos = {kind: [_info(name, t) for name, _, t in each] for kind, each in shards.items()}
        checksums = {}
        if self._hardlinks and shards["base"]:
            digests = [_digest(t.cpu(), name) for name, _, t in shards["base"]]
            checksums["base"] = _native.FileChecksum(infos["base"], digests)
            if self._hardlinks.may_have(checksums["base"]):
                shards["base"] = []
        tensors = [tensor for each in shards.values() for *_, tensor in each]
        if self._staging:
            lease = self._staging.copy(tensors)
            if checksums and shards["base"]:
                # The next save can hard-link the frozen weights, so it needs a far smaller buffer.
                self._staging.release()
        else:
            lease = _Lease([tensor.cpu().contiguous() for tensor in tensors])
        addresses = (tensor.data_ptr() for tensor in lease)
        for kind, each in shards.items():
            if infos[kind]:
                own, refuses_nan = [next(addresses) for _ in each], kind in ("weights", "optimizer")
                name = f"{kind}-{rank}.safetensors"
                files.append(
                    _native.ResumeFile(name, infos[kind], own, refuses_nan, checksums.get(kind))
                )
        return _native.ResumeFiles(files, self._hardlinks, lease, self._staging is None)


def _describe(
    entries: Entries, document: dict[str, Any], shards: dict[str, list[NamedShard]]
) -> None:
    """Fills `document`, which becomes rank-N.json, and lists the tensors by kind of file."""
    firsts: dict[Any, str] = {}
    document |= {"settings": entries.settings(), "ties": {}, "adapters": []}
    for held in entries.held():
        if held.is_adapter:
            document["adapters"].append(held.name)
        if (first := firsts.setdefault(held.shard.identity, held.name)) != held.name:
            document["ties"][held.name] = first
            continue
        kind = "weights" if held.shard.is_trained or held.is_adapter else "base"
        if not (isinstance(held.tensor, torch.nn.Parameter | None) or held.is_buffer):
            kind = "weights"  # a dict of tensors does not say which of them are frozen
        shard = held.name, place_of(held.shard), held.shard.local
        shards["buffers" if held.is_buffer else kind].append(shard)
    non_persistent = {each.name: each.shard.local for each in entries.non_persistent_buffers()}
    document["passing"] = [
        name for name, t in non_persistent.items() if t.numel() <= _LARGEST_NON_PERSISTENT
    ]
    for name in document["passing"]:
        # Dynamic RoPE changes its frequencies by state that is in no tensor, so the original
        # frequencies are saved.
        owner, dot, last = name.rpartition(".")
        tensor = non_persistent.get(f"{owner}{dot}original_{last}", non_persistent[name])
        shards["buffers"].append((name, whole(tensor.shape), tensor))

    encode, members = Encoder(), entries.members()
    document["optimizers"] = {
        path: optimizers.describe(path, optimizer, members, encode, shards["optimizer"])
        for path, optimizer in entries.optimizers.items()
    }
    document |= {"objects": {}, "values": {}, "per_rank": sorted(entries.per_rank)}
    for path, entry in entries.others.items():
        value = encode(call_entry(path, entry.get), f"state[{path!r}]")
        document["objects" if entry.is_object else "values"][path] = value
    shards["rank"] += [(name, whole(t.shape), t) for name, t in encode.tensors.items()]
    for kind, each in shards.items():
        shards[kind] = sorted(
            (shard for shard in each if shard[1].count or shard[1].is_whole), key=lambda p: p[0]
        )


def _whole_and_sharded(shards: list[NamedShard]) -> list[list[NamedShard]]:
    """Splits into two groups: whole tensors, and true shards, which have fewer replicas."""
    return [[shard for shard in shards if shard[1].is_whole is flag] for flag in (True, False)]


def _hash(shards: list[NamedShard], per_rank: tuple[str, ...], rank: int) -> str:
    listed = [
        (name, tuple(place), name.startswith(per_rank) and rank + 1) for name, place, _ in shards
    ]
    return hashlib.sha256(repr(listed).encode()).hexdigest()


def _sample(shards: list[NamedShard]) -> str:
    """Hashes a few values of each tensor, to tell replicas from tensors that only share a name.

    Pipeline stages and local experts give the same name to different tensors on different ranks.
    """
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for *_, tensor in shards:
        few = tensor.reshape(-1)[:: tensor.numel() // 7 + 1]
        copy = torch.empty(len(few), dtype=few.dtype, device=few.device).copy_(few)
        by_device.setdefault(tensor.device, []).append(copy.view(torch.uint8))
    return "".join(_digest(torch.cat(each).cpu(), "") for each in by_device.values())


def _digest(tensor: torch.Tensor, name: str) -> str:
    """Digests a tensor. The argument keeps it alive, as a view is only an address."""
    return _native.digest_of(view_of(tensor, name))


def _info(name: str, tensor: torch.Tensor) -> _native.TensorInfo:
    return _native.TensorInfo([name], tensor.shape, view_of(tensor, name).dtype, UNKNOWN)
