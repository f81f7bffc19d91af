"""Makes this rank's files of resume state, for the core to write. docs/formats.md has them."""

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
from weightsync._checkpoints.state.optimizers import Piece
from weightsync._checkpoints.state.places import place_of, whole
from weightsync._checkpoints.state.values import Encoder
from weightsync._model.tensors import UNKNOWN, Info, view_of

_DEALT = ("base", "weights", "optimizer")  # the kinds of file whose replicas are written once
_ALIGNMENT = 64
_LARGEST_PASSING = 1 << 16  # elements; larger ones are masks and caches


class _Lease:
    """The core holds it for as long as it reads the tensors."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors = tensors


class _Buffer:
    """Host memory with a view for each tensor of one save."""

    def __init__(self, size: int) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.views: list[torch.Tensor] = []
        self.layout: list[tuple[torch.dtype, torch.Size]] = []
        self.lease: Callable[[], _Lease | None] = lambda: None


class _Staging:
    """Copies the state to host memory, so that training can go on while it is written.

    Fresh pages are slow to fill, and views slow to make, so a save reuses an ended save's buffer.
    """

    def __init__(self) -> None:
        self._pool: list[_Buffer] = []

    def copy(self, tensors: list[torch.Tensor]) -> _Lease:
        sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors]
        total, busy = sum(sizes), [each for each in self._pool if each.lease()]
        fitting = [e for e in self._pool if e not in busy and total <= len(e.memory) <= 2 * total]
        self._pool = busy  # first, so that the other buffers are freed before a new one is made
        buffer = fitting[0] if fitting else _Buffer(total)
        layout = [(each.dtype, each.shape) for each in tensors]
        if layout != buffer.layout:
            parts = buffer.memory[:total].split(sizes) if sizes else ()
            buffer.layout, buffer.views = (
                layout,
                [
                    part[: each.nbytes].view(each.dtype).view(each.shape)
                    for each, part in zip(tensors, parts, strict=True)
                ],
            )
        lease = _Lease([view.copy_(each) for view, each in zip(buffer.views, tensors, strict=True)])
        buffer.lease = weakref.ref(lease)
        self._pool.append(buffer)
        return lease

    def release(self) -> None:
        self._pool.clear()


class Capturer:
    def __init__(self, ranks: Ranks, twins: _native.HardlinkIndex | None, copies: bool) -> None:
        self._ranks, self._twins = ranks, twins
        self._staging = _Staging() if copies else None
        self._checked: set[str] | None = None  # the keys of the last state that could be saved

    def release(self) -> None:
        if self._staging:
            self._staging.release()

    def check(self, model: Any, state: Mapping[str, Any]) -> None:
        """Refuses state that could never be saved, when its keys are first seen."""
        if isinstance(state, Mapping) and set(state) == self._checked:
            return
        with torch.inference_mode(False), torch.no_grad():
            entries = Entries(model, state)
            # Asking a data loader for its state may start it, which draws random numbers.
            entries.drop({path for path, each in entries.others.items() if each.is_data_loader})
            _describe(entries, {}, collections.defaultdict(list))
        self._checked = set(state)

    def __call__(self, model: Any, state: Mapping[str, Any]) -> tuple[Any, ...]:
        """Collective. As to_state in binding/checkpoints.cc has it."""
        document: dict[str, Any] = {"ranks": self._ranks.size}
        pieces: dict[str, list[Piece]] = {kind: [] for kind in (*_DEALT, "buffers", "rank")}

        cards: set[int] = set()

        def describe() -> list[str]:
            entries = Entries(model, state)
            cards.update(entries.cards())
            _describe(entries, document, pieces)
            own = tuple(f"{path}:" for path in entries.per_rank)
            return [_hash(half, own, self._ranks.rank) for half in halves()]

        def halves() -> list[list[Piece]]:
            return [half for kind in _DEALT for half in _halves(pieces[kind])]

        with torch.inference_mode(False), torch.no_grad():
            hashes = self._ranks.poll(describe)
            replicas = self._replicas(hashes, halves())
            document["replicas"] = {k: replicas[2 * i : 2 * i + 2] for i, k in enumerate(_DEALT)}
            for kind, own in document["replicas"].items():
                pieces[kind] = self._share_of(kind, pieces[kind], own)
            return self._files(document, pieces, cards)

    def _replicas(self, hashes: list[list[str]], halves: list[list[Piece]]) -> list[list[int]]:
        """Collective. For each half, the ranks whose pieces have the same names and values."""

        def alike(keys: list[Any], i: int) -> list[int]:
            return [rank for rank, key in enumerate(keys) if key[i] == keys[self._ranks.rank][i]]

        def with_samples() -> list[str]:
            own = enumerate(zip(hashes[self._ranks.rank], halves, strict=True))
            return [
                key + _sample(half) if len(alike(hashes, i)) > 1 else key for i, (key, half) in own
            ]

        keys = self._ranks.poll(with_samples)
        return [alike(keys, i) if half else [] for i, half in enumerate(halves)]

    def _share_of(self, kind: str, pieces: list[Piece], replicas: list[list[int]]) -> list[Piece]:
        share = []
        for half, ranks in zip(_halves(pieces), replicas, strict=True):
            # A base stays in one file, which is then the same for any number of replicas.
            loads = dict.fromkeys(ranks[:1] if kind == "base" else ranks, 0)
            for piece in half:
                lightest = min(loads, key=loads.__getitem__)
                loads[lightest] += piece[2].nbytes
                if lightest == self._ranks.rank:
                    share.append(piece)
        return share

    def _files(
        self, document: dict[str, Any], pieces: dict[str, list[Piece]], cards: set[int]
    ) -> tuple[Any, ...]:
        rank = self._ranks.rank
        everything = [piece for each in pieces.values() for piece in each]
        document["places"] = {n: place for n, place, t in everything if place != whole(t.shape)}
        random = Encoder()(generators.of_this_process(cards), "the random state")
        files: list[Any] = [
            (f"rank-{rank}.json", json.dumps(document).encode()),
            (f"random-{rank}.json", json.dumps(random).encode()),
        ]
        infos = {kind: [_info(name, t) for name, _, t in each] for kind, each in pieces.items()}
        stamps = {}
        if self._twins and pieces["base"]:
            digests = [_digest(t.cpu(), name) for name, _, t in pieces["base"]]
            stamps["base"] = _native.FileChecksum(infos["base"], digests)
            if self._twins.may_have(stamps["base"]):
                pieces["base"] = []
        tensors = [tensor for each in pieces.values() for *_, tensor in each]
        if self._staging:
            lease = self._staging.copy(tensors)
            if stamps and pieces["base"]:
                self._staging.release()  # the next save needs far less
        else:
            lease = _Lease([tensor.cpu().contiguous() for tensor in tensors])
        addresses = (tensor.data_ptr() for tensor in lease.tensors)
        for kind, each in pieces.items():
            if infos[kind]:
                own, is_judged = [next(addresses) for _ in each], kind in ("weights", "optimizer")
                name = f"{kind}-{rank}.safetensors"
                files.append((name, infos[kind], own, is_judged, stamps.get(kind)))
        return files, self._twins, lease, self._staging is None


def _describe(entries: Entries, document: dict[str, Any], pieces: dict[str, list[Piece]]) -> None:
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
            kind = "weights"  # of a dict, which does not tell
        piece = held.name, place_of(held.shard), held.shard.local
        pieces["buffers" if held.is_buffer else kind].append(piece)
    passing = {each.name: each.shard.local for each in entries.passing()}
    document["passing"] = [name for name, t in passing.items() if t.numel() <= _LARGEST_PASSING]
    for name in document["passing"]:
        # Dynamic RoPE moves away from its original, by rules whose own state is in no tensor.
        owner, dot, last = name.rpartition(".")
        tensor = passing.get(f"{owner}{dot}original_{last}", passing[name])
        pieces["buffers"].append((name, whole(tensor.shape), tensor))

    encode, members = Encoder(), entries.members()
    document["optimizers"] = {
        path: optimizers.describe(path, optimizer, members, encode, pieces["optimizer"])
        for path, optimizer in entries.optimizers.items()
    }
    document |= {"objects": {}, "values": {}, "per_rank": sorted(entries.per_rank)}
    for path, entry in entries.others.items():
        value = encode(call_entry(path, entry.get), f"state[{path!r}]")
        document["objects" if entry.is_object else "values"][path] = value
    pieces["rank"] += [(name, whole(t.shape), t) for name, t in encode.tensors.items()]
    for kind, each in pieces.items():
        pieces[kind] = sorted(
            (piece for piece in each if piece[1].count or piece[1].is_whole), key=lambda p: p[0]
        )


def _halves(pieces: list[Piece]) -> list[list[Piece]]:
    """Whole tensors have more replicas than shards do."""
    return [[piece for piece in pieces if piece[1].is_whole is half] for half in (True, False)]


def _hash(pieces: list[Piece], per_rank: tuple[str, ...], rank: int) -> str:
    listed = [
        (name, tuple(place), name.startswith(per_rank) and rank + 1) for name, place, _ in pieces
    ]
    return hashlib.sha256(repr(listed).encode()).hexdigest()


def _sample(pieces: list[Piece]) -> str:
    """Ranks may give one name to what each has alone, as pipeline stages and local experts do."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for *_, tensor in pieces:
        few = tensor.reshape(-1)[:: tensor.numel() // 7 + 1]
        copy = torch.empty(len(few), dtype=few.dtype, device=few.device).copy_(few)
        by_device.setdefault(tensor.device, []).append(copy.view(torch.uint8))
    return "".join(_digest(torch.cat(each).cpu(), "") for each in by_device.values())


def _digest(tensor: torch.Tensor, name: str) -> str:
    """A view is only an address, so the tensor must be held until the end."""
    return _native.digest_of(view_of(tensor, name))


def _info(name: str, tensor: torch.Tensor) -> Info:
    return [name], tensor.shape, view_of(tensor, name)[1], UNKNOWN
