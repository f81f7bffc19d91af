"""Sorts what a user lists as engines by how a version reaches each."""

from collections.abc import Iterable
from typing import Any

from weightsync import _native
from weightsync._errors import Error
from weightsync._receiver import Receiver
from weightsync._takers import Client, Colocated, Taker, is_client

Engine = str | Receiver | Any  # or a client, or on the other ranks None in its place


class Engines:
    def __init__(self, engines: Iterable[Engine] | Engine, rank: int) -> None:
        self.urls: list[str] = []
        self.receivers: list[_native.Control] = []
        self.takers: list[Taker] = []
        self.has_clients = False
        is_one = isinstance(engines, str) or is_client(engines) or not isinstance(engines, Iterable)
        listed: Any = [engines] if is_one else engines
        for engine in {id(each): each for each in listed}.values():
            self._add(engine, rank)

    def _add(self, engine: Engine, rank: int) -> None:
        if isinstance(engine, str):
            self.urls.append(engine)
        elif isinstance(engine, Receiver) and engine._function and engine._is_alone:
            name = f"loader {len(self.takers)} of rank {rank}"
            self.takers.append(Colocated(name, engine._function, engine._native.feeder()))
        elif isinstance(engine, Receiver):
            self.receivers.append(engine._native.control())
        elif is_client(engine) or (engine is None and rank != 0):
            self.has_clients = True
            if rank == 0:
                self.takers.append(Client(engine))
        else:
            raise Error(
                "an engine must be a URL or a Receiver, or a client that has update_named_params "
                f"or update_named_param, not {engine!r}"
            )
