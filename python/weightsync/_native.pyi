"""Types of the C++ extension module, which is defined in python/binding/."""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, overload

from weightsync._checkpoints.save.saving import SaveContext
from weightsync._engine.engine_model import EngineModel
from weightsync._group import TorchGroup
from weightsync._remote.locations import StoreAccess
from weightsync._remote.store import Store
from weightsync._trainer.sinks import FullTensorSink

GRACE_SECONDS: float

def clean_names(keys: Sequence[str], /) -> list[str]: ...
def count_json_values(text: bytes, /) -> int: ...
def log_to(pipe: int, /) -> None: ...
def advance_clock(seconds: float) -> None: ...
def detach_from_files(spans: Sequence[tuple[int, int]], /) -> None: ...
def instruction_sets() -> list[str]: ...
def capture(
    source: TensorView,
    target: TensorView,
    factors: Sequence[TensorView],
    scale: float,
    instruction_set: str,
    /,
) -> tuple[str, bool, bool]: ...
def bare_cast(source: TensorView, target: TensorView, sharers: int, /) -> None: ...
def list_checkpoints(*folders: bytes) -> list[tuple[bytes, str]]: ...
def require_readable(store: StoreAccess, /) -> None: ...
def damage_in_files(checkpoint: bytes, names: set[str], with_tensors: bool, /) -> str: ...
def damage_in(checkpoint: bytes, part: int, parts: int, /) -> str: ...
def map_file(path: bytes, /) -> list[tuple[TensorInfo, int, Pages]]: ...
def map_folder(path: bytes, /) -> list[tuple[TensorInfo, int, Pages]]: ...
def require_checkpoint_name(name: str, /) -> None: ...
def is_in_memory(path: bytes, /) -> bool: ...
def config_differences(of_model: Config, saved: Config, /) -> list[str]: ...
def digest_of(view: TensorView, /) -> str: ...
def held_slices(size: int, splits: Sequence[Split], positions: Sequence[int], /) -> list[slice]: ...

class Role(enum.Enum):
    PARAMETER = 0
    BUFFER = 1
    UNKNOWN = 2
    ADAPTER = 3

class InFlight(enum.Enum):
    FINISH = 0
    KEEP = 1
    ABORT = 2

class Nesting(enum.Enum):
    BY_THREAD = 0
    NESTED = 1
    OUTERMOST = 2

class Until(enum.Enum):
    SERVING = 0
    SAVED = 1
    STORED = 2
    ALL = 3

class RuleKind(enum.Enum):
    IDENTITY = 0
    IMMUTABLE = 1
    TENSOR = 2
    ATTRIBUTES = 3
    MODULE = 4
    WHOLE_MODULE = 5

class Rule:
    """What a Fingerprint records of an object. python/binding/fingerprint.cc has the details."""

    def __init__(
        self,
        kind: RuleKind,
        names: tuple[str, ...] = (),
        read: Callable[[Any], object] | None = None,
        has_identity: bool = True,
    ) -> None: ...

class AddressUpdate: ...

class Fingerprint:
    def __init__(
        self, root: object, rule_of: Callable[[type], Rule], dlpack: object, /
    ) -> None: ...
    def has_same_structure(self, root: object, /) -> bool:
        """Whether the model is unchanged, apart from its tensors' layouts and addresses."""
    def is_unchanged(self, root: object, /) -> bool: ...
    def follow(self, root: object, stream: int, /) -> AddressUpdate | None:
        """If only addresses have changed, records the new ones and returns how they have moved."""
    def has_views(self, tensors: list[Any], views: list[TensorView], /) -> bool:
        """Whether each view is of its tensor's memory as that was first recorded."""
    def has_objects(self, objects: list[Any], /) -> bool: ...

class SlotViews:
    def __init__(self, views: Sequence[TensorView], /) -> None: ...

class TensorView:
    """Memory that something else keeps alive. `device` is a CUDA index, or -1 for the CPU."""

    def __init__(
        self, address: int, dtype: str, shape: Sequence[int], strides: Sequence[int], device: int, /
    ) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def strides(self) -> list[int]: ...
    @property
    def device(self) -> int: ...
    def key(self) -> bytes: ...

class TensorInfo:
    names: list[str]  # a copy, so assign it to change it
    dtype: str
    is_kept: bool
    def __init__(
        self, names: Sequence[str], shape: Sequence[int], dtype: str, role: Role, /
    ) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def role(self) -> Role: ...

class Region:
    def __init__(self, offsets: Sequence[int], extents: Sequence[int], /) -> None: ...

class Split:
    def __init__(self, axis: int, dimension: int, packs: int, parts: int, /) -> None: ...

class Sharding:
    def __init__(self, axis: int, offset: int, chunk: int, splits: Sequence[Split], /) -> None: ...
    @staticmethod
    def of_range(first: int, count: int, /) -> Sharding: ...
    @staticmethod
    def of_box(
        name: str, shape: Sequence[int], offsets: Sequence[int], extents: Sequence[int], /
    ) -> Sharding: ...

class LocalTensor:
    @property
    def info(self) -> TensorInfo: ...
    @property
    def view(self) -> TensorView: ...

class Adapter:
    """The constructor leaves `a` and `b` empty."""

    def __init__(
        self,
        a: LocalTensor,
        b: LocalTensor,
        transposed: bool,
        scale: float,
        experts: int,
        magnitude: LocalTensor | None,
        /,
    ) -> None: ...

class Tokens:
    """The constructor leaves `rows` empty."""

    def __init__(self, rows: LocalTensor, indices: Sequence[int], /) -> None: ...

class Unpacking:
    """The arguments from `table` on are addresses, or 0."""

    def __init__(
        self,
        dtype: str,
        block: int,
        nested_block: int,
        table: int,
        absmax: int,
        nested_table: int,
        nested_absmax: int,
        nested_offset: int,
        /,
    ) -> None: ...

class ModelTensor(LocalTensor):
    """Without a shape and a sharding, the view is the whole tensor."""

    quantised: Unpacking | None
    @overload
    def __init__(
        self, name: str, role: Role, replicas_agree: bool, view: TensorView, /
    ) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        role: Role,
        replicas_agree: bool,
        view: TensorView,
        shape: Sequence[int],
        sharding: Sharding,
        /,
    ) -> None: ...
    def add(self, change: Adapter | Tokens, /) -> None: ...

class Model:
    """`add` leaves its tensor empty, and the core empties a Model that it is given."""

    conversions: Conversions
    config: Config
    def __init__(self, capacity: int, /) -> None: ...
    def add(self, tensor: ModelTensor, /) -> None: ...
    def place(self, positions: Sequence[int], device: int, stream: int, /) -> None: ...
    def tensor(self, index: int, /) -> ModelTensor: ...
    @property
    def tensors(self) -> list[ModelTensor]: ...
    def manifest(self) -> list[TensorInfo]: ...

class Encoding:
    def __init__(self, dtype: str | None, per_channel: bool, /) -> None: ...

class Rename:
    def __init__(self, scope: str, pattern: str, replacement: str, /) -> None: ...

class LoadRules:
    def __init__(
        self,
        prefix: str,
        ignored: Sequence[str],
        renames: Sequence[Rename],
        embeddings: Sequence[str],
        skips_unexpected: bool,
        /,
    ) -> None: ...

class Workers:
    def __init__(
        self, rank: int, count: int, name: str, timeout: float, address: str, /
    ) -> None: ...

class Version:
    @property
    def step(self) -> int: ...
    def id(self) -> str: ...

class EngineReport:
    @property
    def name(self) -> str: ...
    @property
    def transport(self) -> str: ...
    @property
    def bytes_sent(self) -> int: ...
    @property
    def backend(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def pause_seconds(self) -> float: ...
    @property
    def notes(self) -> list[str]: ...

class Report:
    @property
    def step(self) -> int: ...
    @property
    def version_id(self) -> str: ...
    @property
    def capture_seconds(self) -> float: ...
    @property
    def serving_seconds(self) -> float: ...
    @property
    def saved_seconds(self) -> float: ...
    @property
    def stored_seconds(self) -> float: ...
    @property
    def stored(self) -> Literal["", "anchor", "delta"]: ...
    @property
    def bytes_stored(self) -> int: ...
    @property
    def engines(self) -> list[EngineReport]: ...
    @property
    def checkpoint(self) -> bytes: ...
    @property
    def phases(self) -> dict[str, float]: ...
    @property
    def left_behind(self) -> dict[str, str]: ...
    @property
    def skipped(self) -> bool: ...

class WorkerStaging:
    @property
    def place(self) -> str: ...
    @property
    def bytes(self) -> int: ...

class Preview:
    @property
    def bytes_by_transport(self) -> dict[str, dict[str, int]]: ...
    @property
    def staging(self) -> dict[str, list[WorkerStaging]]: ...
    @property
    def engines(self) -> list[EngineReport]: ...
    @property
    def left_behind(self) -> dict[str, str]: ...
    @property
    def snapshot_bytes(self) -> int: ...
    @property
    def snapshots(self) -> int: ...
    def manifest(self) -> list[TensorInfo]: ...

class SaveArgs:
    """It serves one call of a Publisher, which leaves it empty."""

    def __init__(
        self,
        *,
        epoch: float | None,
        exports: bool,
        exported: Callable[[], Model] | None,
        sidecars: Callable[..., Any] | None,
        label: Callable[[], CheckpointLabel],
        state: Callable[[], ResumeFiles] | None,
        check_state: Callable[[], object] | None,
    ) -> None: ...

class CheckpointLabel:
    def __init__(
        self, name: str, is_named: bool, epoch: float | None, metrics: Mapping[str, float], /
    ) -> None: ...

class Resumed:
    is_from_upload: bool
    @overload
    def __init__(
        self,
        run: str,
        step: int,
        epoch: float | None,
        restarts: int,
        number: int,
        is_from_upload: bool,
        own_restarts: int,
        /,
    ) -> None: ...
    @overload
    def __init__(self, other: Resumed, /) -> None: ...
    @property
    def number(self) -> int: ...

class CopiedTensors:
    def __init__(
        self, tensors: Sequence[TensorInfo], addresses: Sequence[int], lease: object, /
    ) -> None: ...
    @property
    def tensors(self) -> list[TensorInfo]: ...

class ResumeFile:
    """The constructor leaves the tensors empty."""

    @overload
    def __init__(self, name: str, text: bytes, /) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        tensors: Sequence[TensorInfo],
        addresses: Sequence[int],
        refuses_nan: bool,
        hardlink: FileChecksum | None,
        /,
    ) -> None: ...

class ResumeFiles:
    """The constructor leaves the files empty."""

    def __init__(
        self,
        files: Sequence[ResumeFile],
        hardlinks: HardlinkIndex | None,
        lease: object,
        are_live: bool,
        /,
    ) -> None: ...

class FileChecksum:
    def __init__(self, tensors: list[TensorInfo], digests: list[str], /) -> None: ...

class HardlinkIndex:
    def __init__(self, places: list[bytes], /) -> None: ...
    def may_have(self, checksum: FileChecksum, /) -> bool: ...

class Control: ...
class Coordinator: ...

class TensorStream:
    def fill(self, addresses: list[int], /) -> None: ...

class StartingPoint:
    def __init__(
        self, folder: bytes, dtype: str, layers: int, ties_head: bool, has_head: bool, /
    ) -> None: ...
    def manifest(self) -> list[TensorInfo]: ...
    def draft(self) -> list[TensorInfo]: ...
    def digests(self) -> list[str]: ...

class Vllm:
    def __init__(self, url: str, token: str, /) -> None: ...
    def ask(self, path: str, body: str, seconds: float, /) -> str: ...
    def pause(self, in_flight: InFlight, deadline: Deadline, /) -> None: ...
    def extend_pause(
        self, in_flight: InFlight, is_half_loaded: bool, deadline: Deadline, /
    ) -> None: ...
    def resume(self, seconds: float, /) -> None: ...

class Conversions:
    def __init__(self, json: str, /) -> None: ...

class Config:
    def __init__(self, json: str, /) -> None: ...

def config_in_vllm(stored: str, settings: str, /) -> Config: ...
def config_in_sglang(stored: str, settings: str, /) -> Config: ...

class Update:
    def done(self) -> bool: ...
    def wait(self, until: Until, seconds: float, /) -> Report | None: ...

class Downloads:
    def __init__(self, access: StoreAccess, /) -> None: ...
    def files(
        self, folder: str, sizes: dict[str, int], into: bytes, shows_progress: bool, /
    ) -> None: ...
    def headers(self, folder: str, sizes: dict[str, int], into: bytes, /) -> None: ...

class Publisher:
    def __init__(
        self,
        *,
        group: TorchGroup | None,
        describe: Callable[[], Model],
        urls: list[str],
        list_urls: Callable[[], list[str]] | None,
        receivers: list[Control],
        sinks: list[FullTensorSink],
        checkpoints: SaveContext | None,
        sidecars: Callable[..., Any],
        dtype: Encoding,
        checkpoint_dtype: Encoding,
        transport: str,
        snapshot: bool,
        bucket_bytes: int,
        in_flight: str,
        require: str,
        backlog: str,
        delta: bool | None,
        fan_out: bool | None,
        run_id: str,
        serve_as: str,
        token: str | None,
        timeout: float,
        connect_timeout: float,
        drain_timeout: float | None,
        on_bucket: Callable[[float], None] | None,
        force: bool,
        store: Store | None,
        store_access: StoreAccess | None,
    ) -> None: ...
    def publish(
        self, describe: Callable[[], Model], save_args: SaveArgs, step: int, save: bool | None, /
    ) -> Update: ...
    def save(self, describe: Callable[[], Model], save_args: SaveArgs, step: int, /) -> Update: ...
    def save_final(self, describe: Callable[[], Model], save_args: SaveArgs, /) -> bool: ...
    def preview(self, describe: Callable[[], Model], /) -> Preview: ...
    def release(self) -> None: ...
    def cancel(self) -> None: ...
    def close(self, collective: bool, /) -> None: ...

def full_tensors(
    *, group: TorchGroup | None, describe: Callable[[], Model], dtype: Encoding
) -> FullTensors: ...

class FullTensors:
    def manifest(self) -> list[TensorInfo]: ...
    def buckets(self, bytes: int, /) -> list[int]: ...
    def fill(self, first: int, addresses: list[int], stream: int, timeout: float, /) -> None: ...

class Pages:
    address: int
    size: int
    is_on_gpu: bool
    descriptor: int
    def forget(self) -> None: ...

def require_gpu(gpu: int, /) -> None: ...
def reserve_on_gpu(gpu: int, sizes: Sequence[int], /) -> Pages: ...

class Deadline:
    @staticmethod
    def after(seconds: float, /) -> Deadline: ...
    def seconds_left(self) -> float: ...

class VersionDigests:
    def by_name(self) -> dict[str, str]: ...

class Pin:
    def version(self) -> Version | None: ...
    def release(self) -> None: ...

class Receiver:
    url: str
    def __init__(
        self,
        *,
        declare: Callable[[], EngineModel],
        swap_timeout: float | None,
        manual_commit: bool,
        workers: Workers,
        group: TorchGroup | None,
        data_host: str,
        follow: StoreAccess | None,
        listen: str | None,
        data_port: int,
        token: str | None,
        insecure: bool,
        wait_for_version: bool,
        certificate: bytes,
        private_key: bytes,
        on_commit: Callable[[int], object] | None,
        routes: Callable[[str, bytes, bytes], tuple[int, str | Iterator[str]] | None] | None,
    ) -> None: ...
    def version(self) -> Version | None: ...
    def pin(self, nesting: Nesting, seconds: float, /) -> Pin | None: ...
    def has_live_swap(self) -> bool: ...
    def staged(self) -> bool: ...
    def commit(self) -> bool: ...
    def rollback(self) -> int: ...
    def control(self) -> Control: ...
    def read(self, call: str, /) -> str: ...
    def coordinator(self) -> Coordinator: ...
    def release(self) -> None: ...
    def close(self) -> None: ...
