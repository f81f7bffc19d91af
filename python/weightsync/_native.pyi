from collections.abc import Callable, Iterator, Sequence
from typing import Any

from weightsync._describe import Described
from weightsync._fp8 import Encoding
from weightsync._group import TorchGroup
from weightsync._sidecars import Sidecars
from weightsync._slots import Slots
from weightsync._tensors import Info, View

def clean_names(keys: Sequence[str], /) -> list[str]: ...
def detach_from_files(spans: Sequence[tuple[int, int]], /) -> None: ...
def instruction_sets() -> list[str]: ...
def capture(
    source: View, target: View, factors: tuple[View, ...], scale: float, instruction_set: str, /
) -> tuple[str, bool, bool]: ...
def bare_cast(source: View, target: View, sharers: int, /) -> None: ...

class Control: ...

class Conversions:
    def __init__(self, json: str, /) -> None: ...

class Update:
    def done(self) -> bool: ...
    def wait(self, until: int, seconds: float, /) -> tuple[Any, ...] | None: ...

class Publisher:
    def __init__(
        self,
        *,
        group: TorchGroup | None,
        describe: Callable[[], Described],
        urls: list[str],
        receivers: list[Control],
        checkpoints: bytes,
        sidecars: Sidecars,
        dtype: Encoding,
        checkpoint_dtype: Encoding,
        transport: str,
        token: str | None,
        timeout: float,
        connect_timeout: float,
    ) -> None: ...
    def publish(self, describe: Callable[[], Described], step: int, save: bool, /) -> Update: ...
    def save(self, describe: Callable[[], Described], step: int, /) -> Update: ...
    def close(self, collective: bool, /) -> None: ...

class FullTensors:
    def __init__(
        self, *, group: TorchGroup | None, describe: Callable[[], Described], dtype: Encoding
    ) -> None: ...
    def manifest(self) -> list[Info]: ...
    def buckets(self, bytes: int, /) -> list[int]: ...
    def fill(self, first: int, addresses: list[int], stream: int, timeout: float, /) -> None: ...

class Pages:
    address: int
    size: int
    is_on_gpu: bool

class Pin:
    def version(self) -> tuple[int, str] | tuple[None, None]: ...
    def release(self) -> None: ...

class Receiver:
    url: str
    def __init__(
        self,
        *,
        declare: Callable[[], Slots],
        swap_timeout: float,
        manual_commit: bool,
        workers: tuple[int, int, str, float],
        listen: str | None,
        data_port: int,
        token: str | None,
        insecure: bool,
        on_commit: Callable[[int], object] | None,
        routes: Callable[[str, bytes, bytes], tuple[int, str | Iterator[str]] | None] | None,
    ) -> None: ...
    def version(self) -> tuple[int, str] | tuple[None, None]: ...
    def pin(self, nesting: int, seconds: float, /) -> Pin | None: ...
    def staged(self) -> bool: ...
    def commit(self) -> bool: ...
    def control(self) -> Control: ...
    def close(self) -> None: ...
