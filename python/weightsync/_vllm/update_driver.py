"""The part of the plugin that runs only in vLLM's worker 0, on weightsync's threads.

It owns a Receiver, and drives each swap through vLLM's own routes. As the trainer does not drive
the swap, a trainer that dies never leaves vLLM paused.
"""

import dataclasses
import json
import os
import secrets
import threading
import time
from typing import Any

from weightsync._engine.loaders import Loader, StagedVersion
from weightsync._engine.receiver import Receiver
from weightsync._errors import EngineError, Error
from weightsync._native import Config, Deadline, InFlight, Pages
from weightsync._vllm import shared
from weightsync._vllm.adapter import Adapter, LoraServing, require_lora_flags
from weightsync._vllm.base_weights import BaseWeights
from weightsync._vllm.routes import Routes

_LOAD_SECONDS = 600  # a load that has begun should finish, even if the trainer has given up


@dataclasses.dataclass
class WeightState:
    """The state of vLLM's weights, shared by the UpdateDriver and the worker's own thread."""

    are_asleep: bool = False
    are_stale: bool = False  # dropped in a sleep, or older than the current version
    are_external: bool = False  # loaded by other means
    have_an_adapter: bool = False


@dataclasses.dataclass
class _Version:
    key: str
    pages: Pages
    digests: list[str]


class UpdateDriver(Loader):
    """The loader that pauses vLLM, has all workers load a version, and resumes vLLM.

    `listen` and `stop_listening` run on the worker's own thread. The Loader methods run on the
    receiver's threads. Two flags outlast an update:
    - `_must_resume`: this driver has paused vLLM. A pause that the user made is never resumed.
    - `_weights_invalid`: a load has begun and not succeeded. vLLM stays paused until one does.
    """

    def __init__(self, config: Any, model_settings: Config, weights: WeightState) -> None:
        self._base = BaseWeights(config)
        super().__init__(self._base.manifest)
        self.config = model_settings
        self.name = secrets.token_hex(16)
        self._config, self._weights = config, weights
        self._receiver: Receiver | None = None
        self._address = ""
        self._routes = Routes([], self.name)
        self._staged: _Version | Adapter | None = None
        self._version: _Version | None = None  # kept to reload when vLLM wakes up
        self._lora = LoraServing()
        self._must_resume = self._weights_invalid = False

    def listen(self, request: dict[str, Any]) -> dict[str, Any]:
        """Starts the receiver if necessary, and returns its port.

        Anyone can make this call, so it returns no secret. The receiver checks its own callers.
        """
        chosen = os.environ.get("WEIGHTSYNC_LISTEN")
        stays_local = request["is_local"] and not self._address.startswith("0.0.0.0")
        address = chosen or ("127.0.0.1:0" if stays_local else "0.0.0.0:0")
        if request["publishes"]:  # a read-only caller's URL may be that of a tunnel
            _require_token_if_open(address)
            self._routes = self._routes.with_url(request["url"], request["token"])
        if self._receiver is None or address != self._address:
            if not request["publishes"]:
                return {"answer": self._answer_without_port(request["name"])}
            self._require_idle()
            self.stop_listening()
            self._address = ""
            self._receiver = self._new_receiver(address, _data_port())
            self._address = address
        return {"port": int(str(self._receiver.url).rpartition(":")[2])}

    def _new_receiver(self, address: str | None, data_port: int) -> Receiver:
        return Receiver(
            self,  # type: ignore[arg-type]
            listen=address,
            data_port=data_port,
            insecure=_is_insecure(),
        )

    def _read(self, name: str) -> Any:
        self._receiver = self._receiver or self._new_receiver(None, 0)
        return json.loads(self._receiver._native.read(name))

    def _answer_without_port(self, name: str) -> Any:
        if name in ("", "watch", "slots"):
            return self._read("slots" if name == "slots" else "")
        why = (
            "vLLM's plugin listens on loopback alone, for a trainer on its own host"
            if self._address
            else "vLLM's plugin has no port until a trainer or a push connects"
        )
        if name == "probe":
            return {"closed": why}
        raise EngineError(why)

    def _require_idle(self) -> None:
        """Refuses to replace a receiver that a trainer is connected to.

        A new receiver would know neither the version nor which publishers have been fenced.
        """
        if self._receiver is not None and self._read("")["trainer_connected"]:
            raise EngineError(
                "it listens on loopback, for a trainer on its own host. Call from there, or start "
                "vLLM with WEIGHTSYNC_LISTEN=0.0.0.0:0"
            )

    def stop_listening(self) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver is not None:  # an update in progress may be waiting for the caller's thread
            threading.Thread(target=receiver.close, daemon=True).start()

    def stage(self, version: StagedVersion) -> None:
        manifest, pages, offsets, digests, _, adapter = version
        if adapter is not None:
            require_lora_flags(self._config)
            if self._weights.are_asleep:
                raise EngineError("vLLM's weights are asleep. Wake them before an adapter comes")
            is_known = not (self._weights.are_external or self._weights_invalid)
            if self._weights.are_stale and self._version is None:  # nothing would restore them
                is_known &= self._weights.have_an_adapter
            self._base.require(digests, self._version.digests if self._version else None, is_known)
            self._staged = Adapter(version, *adapter)
            self._staged.test_load(self._routes)
            return
        self._base.require_plausible(manifest)
        key = secrets.token_hex(16)
        self._staged = _Version(key, pages, digests)
        self._routes.ask_workers("map", key=key, version=shared.describe(manifest, pages, offsets))
        until = time.monotonic() + 30
        while time.monotonic() < until:
            if all(each["is_warm"] for each in self._routes.ask_workers("warm", key=key)):
                break
            time.sleep(0.005)

    def pause(self, in_flight: InFlight, deadline: Deadline) -> None:
        is_paused = self._routes.get("/is_paused")["is_paused"]
        self._must_resume |= not is_paused  # the user resumes a pause that the user made
        if is_paused and (self._weights_invalid or not self._must_resume):
            self._routes.server().extend_pause(in_flight, self._weights_invalid, deadline)
        else:
            self._routes.server().pause(in_flight, deadline)

    def load(self, step: int, seconds: float) -> None:
        staged, self._staged = self._staged, None
        assert staged is not None
        seconds = max(seconds, _LOAD_SECONDS)
        if isinstance(staged, Adapter):
            self._lora.serve(staged, self._routes, seconds)
            self._weights.have_an_adapter = True
        else:
            self._version, self._weights_invalid = staged, True
            if self._weights.have_an_adapter:
                self._lora.withdraw(self._routes)
                self._weights.have_an_adapter = False
            self._routes.ask_workers("load", seconds, key=staged.key)
            self._weights_invalid = False
        self._routes.post("/update_weight_version", {"new_version": str(step)})

    def end(self) -> None:
        self._staged = None
        if self._must_resume and not self._weights_invalid:
            self._routes.resume()
            self._must_resume = False
        self._routes.tidy()


def _is_insecure() -> bool:
    return os.environ.get("WEIGHTSYNC_INSECURE", "").strip() == "1"


def _require_token_if_open(address: str) -> None:
    """A new Receiver would check this too, but only after the old one has been closed."""
    has_token = bool(os.environ.get("WEIGHTSYNC_TOKEN", "").strip())
    if address.startswith(("0.0.0.0", "[::]")) and not (has_token or _is_insecure()):
        raise EngineError(
            "vLLM's plugin does not listen beyond loopback with no token. Set WEIGHTSYNC_TOKEN for "
            "vLLM and for the trainer, or on a network that you trust, WEIGHTSYNC_INSECURE=1 for "
            "vLLM"
        )


def _data_port() -> int:
    text = os.environ.get("WEIGHTSYNC_DATA_PORT", "").strip() or "0"
    if not (text.isascii() and text.isdigit()):
        raise Error(f"WEIGHTSYNC_DATA_PORT must be a port, not {text!r}")
    return int(text)
