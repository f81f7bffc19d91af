"""Worker 0's answer to whoever asks the engine for the plugin's port."""

import concurrent.futures
import dataclasses
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

from weightsync._background import in_background
from weightsync._engine.loaders import Loader
from weightsync._errors import EngineError, Error
from weightsync._plugin import receivers
from weightsync._plugin.following import store_to_follow
from weightsync._plugin.named_adapter_loader import NamedAdapterLoader
from weightsync._plugin.receivers import Opening, WorkerReceiver
from weightsync._plugin.served_base import ServedBase

NewLoader = Callable[[], Loader]

UNNAMED_ADAPTER = "weightsync"  # requests select an adapter with no serve_as by this name

_WILDCARDS = ("0.0.0.0", "[::]")
_MOST_NAMES = 256
_POLL_SECONDS = 5  # a caller that has not asked for this long has given up


class Ports:
    """The engine's port, and one for each adapter's name. Each has its own trainer and versions."""

    def __init__(self, base: ServedBase, new_loader: NewLoader, is_sliced: bool) -> None:
        """If `is_sliced`, every worker has a receiver. Otherwise only worker 0 has one."""
        self._base = base
        self._ports = {"": _Port(base, "", new_loader, is_sliced)}
        self._unused = self._port_for("unused")  # answers for the names that no one publishes to

    def listen(self, request: dict[str, Any]) -> dict[str, Any]:
        name = request.get("serve_as", "")
        if name == UNNAMED_ADAPTER:
            raise EngineError(
                f"{name!r} is the name of an adapter with no serve_as. Choose another"
            )
        if name in self._ports:
            port = self._ports[name]
        elif not request["publishes"]:
            return self._unused.listen(request)
        elif len(self._ports) > _MOST_NAMES:
            raise EngineError(f"the plugin serves adapters under at most {_MOST_NAMES} names")
        else:
            port = self._ports[name] = self._port_for(name)
        try:
            return port.listen(request)
        except Exception:
            if name and not port.is_open:
                del self._ports[name]
            raise

    def _port_for(self, name: str) -> "_Port":
        return _Port(self._base, name, lambda: NamedAdapterLoader(name, self._base), False)

    def close(self) -> None:
        for port in (*self._ports.values(), self._unused):
            port.close()


class _Port:
    """Opens the workers' receivers when a trainer first connects.

    `listen` runs on the worker's own thread. While `_opening` is set, another thread is starting
    the receivers, and callers are told to ask again.
    """

    def __init__(self, base: ServedBase, name: str, new_loader: NewLoader, is_sliced: bool) -> None:
        self._base, self._driver, self._name = base, base.driver, name
        self._new_loader, self._is_sliced = new_loader, is_sliced
        self._own = WorkerReceiver(0)
        self._address = ""
        self._opening: concurrent.futures.Future[None] | None = None
        self._last_asked = 0.0

    @property
    def is_open(self) -> bool:
        return bool(self._address)

    def listen(self, request: dict[str, Any]) -> dict[str, Any]:
        """Returns the port, which is no secret. The receiver checks its own callers."""
        if self._is_opening():
            return {"is_opening": True}
        chosen = os.environ.get("WEIGHTSYNC_LISTEN")
        if chosen and self._name:  # the fixed ports are those of the engine's own receiver
            chosen = f"{chosen.rpartition(':')[0]}:0"
        stays_local = request["is_local"] and not self._address.startswith("0.0.0.0")
        address = chosen or ("127.0.0.1:0" if stays_local else "0.0.0.0:0")
        if request["publishes"]:  # a read-only caller's URL may be that of a tunnel
            _require_token_if_open(address, self._driver.engine)
            self._driver.note_trainer(request)
        if self._own.receiver is not None and address == self._address:
            return {"port": int(str(self._own.receiver.url).rpartition(":")[2])}
        if not request["publishes"]:
            return {"answer": self._answer_without_port(request["name"])}
        self._require_idle()
        opening = (
            Opening(address)
            if self._name
            else Opening(address, _data_port(), follow=store_to_follow())
        )
        self._opening = in_background(lambda: self._open(opening))
        return {"is_opening": True}

    def close(self) -> None:
        in_background(self._own.close)

    def _is_opening(self) -> bool:
        """Raises if the opening has failed, unless its caller has given up."""
        now = time.monotonic()
        is_awaited, self._last_asked = now < self._last_asked + _POLL_SECONDS, now
        if self._opening is None or not self._opening.done():
            return self._opening is not None
        opening, self._opening = self._opening, None
        if is_awaited:
            opening.result()
        return False

    def _open(self, opening: Opening) -> None:
        assert opening.listen is not None
        driver, address = self._driver, opening.listen
        if self._name:
            driver.check_adapter(self._name)
        if self._is_sliced and (count := driver.count_workers()) > 1:
            meeting = _meeting_address(address, driver.host_address)
            opening = dataclasses.replace(
                opening, count=count, name=secrets.token_hex(16), address=meeting
            )
        if not opening.address and not self._name:
            driver.require_one_host()
        if opening.count > 1:
            driver.open_receivers(opening)
        self._address = ""
        self._own.open(self._new_loader(), opening)
        self._address = address

    def _read(self, name: str) -> Any:
        """Until a trainer connects, a receiver that takes no version describes the engine."""
        receiver = self._own.receiver or self._own.open(
            NamedAdapterLoader(self._name, self._base), Opening(None)
        )
        return json.loads(receiver._native.read(name))

    def _answer_without_port(self, name: str) -> Any:
        if name in ("", "watch", "slots"):
            return self._read("slots" if name == "slots" else "")
        engine = self._driver.engine
        why = (
            f"{engine}'s plugin listens on loopback alone, for a trainer on its own host"
            if self._address
            else f"{engine}'s plugin has no port until a trainer or a push connects, and no version"
        )
        if name == "probe":
            return {"closed": why}
        raise EngineError(why)

    def _require_idle(self) -> None:
        """Refuses to replace a receiver that a trainer is connected to.

        A new receiver would know neither the version nor which publishers have been fenced.
        """
        if self._own.receiver is not None and self._read("")["trainer_connected"]:
            raise EngineError(
                "it listens on loopback, for a trainer on its own host. Call from there, or start "
                f"{self._driver.engine} with WEIGHTSYNC_LISTEN=0.0.0.0:0"
            )


def _meeting_address(listen: str, own_host: Callable[[], str]) -> str:
    """Returns a free port on worker 0's host, or "" if the receivers stay on loopback."""
    host = listen.rpartition(":")[0]
    host = own_host() if host in _WILDCARDS else host.strip("[]")
    if host in ("localhost", "::1") or host.startswith("127."):
        return ""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family) as probe:
        probe.bind(("", 0))
        return f"{f'[{host}]' if ':' in host else host}:{probe.getsockname()[1]}"


def _require_token_if_open(address: str, engine: str) -> None:
    """A new Receiver would check this too, but only after the old one has been closed."""
    has_token = bool(os.environ.get("WEIGHTSYNC_TOKEN", "").strip())
    if address.startswith(_WILDCARDS) and not (has_token or receivers.is_insecure()):
        raise EngineError(receivers.needs_token(engine))


def _data_port() -> int:
    text = os.environ.get("WEIGHTSYNC_DATA_PORT", "").strip() or "0"
    if not (text.isascii() and text.isdigit()):
        raise Error(f"WEIGHTSYNC_DATA_PORT must be a port, not {text!r}")
    return int(text)
