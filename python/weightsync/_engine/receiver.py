"""The Receiver: checks its options, and starts the C++ core's server for an engine's model."""

import atexit
import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import torch
import torch.distributed as dist

from weightsync import _forks, _logging, _native
from weightsync._engine.engine_model import EngineModel
from weightsync._engine.loaders import FunctionLoader, LoadWeights
from weightsync._engine.pin import Pin
from weightsync._engine.slices import Slot
from weightsync._engine.slots import Model, Slots
from weightsync._engine.workers import Workers, resolve
from weightsync._errors import Error, seconds
from weightsync._model.hf_layout.names import Naming, Renames, Skips, refuse_unmatched
from weightsync._model.user_wrappers import Wrapper
from weightsync._remote.locations import Location
from weightsync._remote.store import Store, access_to_follow

Reply = tuple[int, str | Iterator[str]]  # the status, and JSON text or server-sent events

# Keeps each receiver running until it is closed, even if its creator drops it.
_open: set["Receiver"] = set()


class Receiver:
    """Loads complete, verified versions into a model while the model serves.

    Versions arrive on background threads until `close`. A forked child cannot use the receiver.
    docs/api.md describes the options.
    """

    # Extra HTTP routes on the receiver's port. `weightsync serve` sets them.
    _routes: Callable[[str, bytes, bytes], Reply | None] | None = None
    _forked = False

    def __init__(
        self,
        model: Model | LoadWeights,
        *,
        listen: str | None = "127.0.0.1:8001",
        follow: Location | Store | None = None,
        rename: Renames = (),
        skip: Skips = (),
        wrappers: Iterable[Wrapper] = (),
        data_port: int = 0,
        data_host: str | None = None,
        token: str | None = None,
        insecure: bool = False,
        certificate: str | os.PathLike[str] | None = None,
        private_key: str | os.PathLike[str] | None = None,
        wait_for_version: bool = False,
        swap: Literal["flip", "copy", "in_place"] | None = None,
        swap_timeout: float | None = None,
        manual_commit: bool = False,
        workers: Workers | dist.ProcessGroup | None = None,
        on_commit: Callable[[int], object] | None = None,
        slots: Iterable[Slot] | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        if not (listen is None or isinstance(listen, str)):
            raise Error(f"listen must be an address such as '127.0.0.1:8001', not {listen!r}")
        if type(data_port) is not int or not 0 <= data_port <= 65535:
            raise Error(f"data_port must be a whole number from 0 to 65535, not {data_port!r}")
        if not (data_host is None or isinstance(data_host, str)):
            raise Error(f"data_host must be a host's name or address, not {data_host!r}")
        flags = {
            "insecure": insecure,
            "manual_commit": manual_commit,
            "wait_for_version": wait_for_version,
        }
        for name, flag in flags.items():
            if not isinstance(flag, bool):  # the text "false" must not open the engine
                raise Error(f"{name} must be True or False, not a {type(flag).__name__}")
        if not (on_commit is None or callable(on_commit)):
            raise Error(f"on_commit must be a function of the step, not {on_commit!r}")
        if swap_timeout is not None:
            swap_timeout = seconds("swap_timeout", swap_timeout)
        place, group = resolve(workers, model)
        self._function: FunctionLoader | None = None
        self._is_single_worker = place.count == 1

        def declare() -> EngineModel:
            naming = Naming(rename, skip, wrappers, is_engine=True)
            if isinstance(model, EngineModel):
                return model
            if isinstance(model, torch.nn.Module) or not callable(model):
                if slots is not None or device is not None:
                    raise Error("slots and device are options for a load_weights function only")
                found = Slots(model, swap, naming)
                if self._is_single_worker:  # a pattern may be for another worker's tensors
                    refuse_unmatched(naming.unmatched)
                return found
            if swap not in (None, "copy"):
                raise Error(f"a load_weights function has no swap mode {swap!r}")
            self._function = FunctionLoader(model, naming, slots, device)
            return self._function

        _logging.start()
        self._native = _native.Receiver(
            declare=declare,
            swap_timeout=swap_timeout,
            manual_commit=manual_commit,
            workers=_native.Workers(*dataclasses.astuple(place)),
            group=group,
            listen=listen,
            data_port=data_port,
            data_host=data_host or "",
            token=token,
            insecure=insecure,
            wait_for_version=wait_for_version,
            certificate=_path("certificate", certificate),
            private_key=_path("private_key", private_key),
            on_commit=on_commit,
            routes=self._routes,
            follow=None if follow is None else access_to_follow(follow),
        )
        _forks.guard(self)
        _open.add(self)

    @property
    def url(self) -> str | None:
        """The engine's URL, which is the same on every worker. None if it does not listen."""
        return self._native.url or None

    @property
    def version(self) -> int | None:
        """The step being served, or None before the first version."""
        return version.step if (version := self._native.version()) else None

    @property
    def version_id(self) -> str | None:
        """The ID of the version being served. Unlike a step, an ID never repeats."""
        return version.id() if (version := self._native.version()) else None

    def pin(self) -> Pin:
        """`with receiver.pin() as version:` keeps the weights unchanged. So does `async with`."""
        _forks.require_unforked(self)
        self._refuse_within_loader("pin")
        return Pin(self._native)

    @property
    def staged(self) -> bool:
        """With `manual_commit`: whether a version waits for `commit`."""
        _forks.require_unforked(self)
        return self._native.staged()

    def commit(self) -> bool:
        """With `manual_commit`: swaps to the staged version, if any, and says whether it did."""
        _forks.require_unforked(self)
        return self._native.commit()

    def rollback(self) -> int:
        """On worker 0: goes back to the previous version, and returns its step."""
        _forks.require_unforked(self)
        self._refuse_within_loader("rollback")
        return self._native.rollback()

    def release(self) -> None:
        """On worker 0: frees the memory that all workers keep for the next version."""
        _forks.require_unforked(self)
        self._native.release()

    def close(self) -> None:
        """Stops accepting versions. The model keeps its current weights."""
        self._refuse_within_loader("close")
        if not self._forked:
            self._native.close()
        _open.discard(self)

    def _refuse_within_loader(self, call: str) -> None:
        if self._function is not None and self._function.thread == threading.get_ident():
            raise Error(f"load_weights cannot call {call}, which waits for it")

    def __enter__(self) -> "Receiver":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _path(name: str, given: object) -> bytes:
    if given is None:
        return b""
    if isinstance(given, str | os.PathLike) and (path := os.fsencode(given)) and b"\0" not in path:
        return os.path.expanduser(path)
    raise Error(f"{name} must be the path of a PEM file")


@atexit.register
def _close_all() -> None:
    # The core's threads call into Python, so they must end before the interpreter does.
    for receiver in list(_open):
        receiver.close()
