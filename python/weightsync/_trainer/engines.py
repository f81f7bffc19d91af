"""Sorts a Publisher's `engines` option into URLs, in-process receivers and sinks."""

import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from weightsync import _native
from weightsync._engine.receiver import Receiver
from weightsync._errors import Error, require_utf8
from weightsync._trainer.sinks import ClientSink, ColocatedSink, FullTensorSink, is_client

Engine = str | Receiver | Any  # Any is a client object; ranks other than 0 may pass None for it

EnginesOption = Iterable[Engine] | Engine | Callable[[], Iterable[str]]


class Engines:
    def __init__(self, engines: EnginesOption, rank: int) -> None:
        self.urls: list[str] = []
        self.receivers: list[_native.Control] = []
        self.sinks: list[FullTensorSink] = []
        self.has_clients = False
        self.list_urls: Callable[[], list[str]] | None = None
        if callable(engines) and not is_client(engines):
            self.list_urls = functools.partial(_urls_from, engines)
            return
        is_one = isinstance(engines, str) or is_client(engines) or not isinstance(engines, Iterable)
        listed: Any = [engines] if is_one else engines
        for engine in {id(each): each for each in listed}.values():
            self._add(engine, rank)

    def require_can_serve_as(self, name: object, merge: bool, in_flight: str) -> None:
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name.strip()) <= 128):
            raise Error(f"serve_as must be a name of up to 128 characters, not {name!r}")
        if merge:
            raise Error("serve_as names an adapter that the engine applies. Give merge=False too")
        if in_flight == "keep":
            raise Error(
                "with serve_as, a running request cannot move to the new version. Give "
                "in_flight='finish', which then does not wait for requests, or 'abort'"
            )
        if self.receivers or self.sinks:
            raise Error("serve_as needs the URL of a vLLM or SGLang with the plugin")

    def _add(self, engine: Engine, rank: int) -> None:
        if isinstance(engine, str):
            require_utf8("an engine's address", engine)
            self.urls.append(engine)
        elif isinstance(engine, Receiver):
            loader = engine._function
            if loader and loader.takes_any_tensors and engine._is_single_worker:
                name = f"loader {len(self.sinks)} of rank {rank}"
                self.sinks.append(ColocatedSink(name, loader, engine._native.coordinator()))
            else:
                self.receivers.append(engine._native.control())
        elif is_client(engine) or (engine is None and rank != 0):
            self.has_clients = True
            if rank == 0:
                self.sinks.append(ClientSink(engine))
        else:
            raise Error(
                "an engine must be a URL or a Receiver, or a client that has update_named_params "
                f"or update_named_param, not {engine!r}"
            )


def _urls_from(function: Callable[[], object]) -> list[str]:
    given = function()
    urls: list[Any] = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    for url in urls:
        if not isinstance(url, str):
            raise Error(f"a function given as engines must return URLs, not {url!r}")
    return urls


def requirement_of(require: object) -> str:
    """Checks the `require` option, and returns it as the text that the core parses."""
    if isinstance(require, numbers.Real) and not isinstance(require, bool):
        return str(int(require) if isinstance(require, numbers.Integral) else float(require))
    if require == "all":
        return "all"
    raise Error(f"require must be 'all', a number of engines, or a fraction, not {require!r}")
