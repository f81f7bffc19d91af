"""Controls SGLang from its worker 0, through the plugin's socket in the server process."""

import dataclasses
import json
import math
import socket
import struct
from collections.abc import Callable
from typing import Any

import msgspec
from sglang.srt.utils.network import get_local_ip_auto

from weightsync._engine.loaders import StagedVersion
from weightsync._errors import EngineError
from weightsync._native import Deadline, InFlight
from weightsync._plugin.driver import LOAD_SECONDS, Driver
from weightsync._plugin.named_adapter_loader import adapter_files
from weightsync._plugin.receivers import Opening

LENGTH = struct.Struct("<Q")  # precedes each message

_SECONDS = 60  # the timeout of a call that only waits for SGLang's current batch to end


def framed(message: object) -> bytes:
    body: bytes = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


class ServerDriver(Driver):
    engine = "SGLang"

    def __init__(self, workers: int, hosts: int) -> None:
        self._workers, self._hosts = workers, hosts
        self._socket = ""
        self._must_resume = False

    def note_trainer(self, request: dict[str, Any]) -> None:
        self._socket = request["socket"]

    def count_workers(self) -> int:
        return self._workers

    def host_address(self) -> str:
        return str(get_local_ip_auto())

    def require_one_host(self) -> None:
        if self._hosts > 1:
            raise EngineError(
                "SGLang spans several hosts, and its worker 0 listens on loopback. Start it on "
                "every host with WEIGHTSYNC_LISTEN=0.0.0.0:0, WEIGHTSYNC_TOKEN and SGLANG_HOST_IP"
            )

    def open_receivers(self, opening: Opening) -> None:
        self._ask("open", opening=dataclasses.asdict(opening))

    def pause(self, in_flight: InFlight, deadline: Deadline) -> None:
        self._must_resume = True
        while not self._ask("pause", in_flight=in_flight.name, seconds=_step_towards(deadline)):
            if deadline.seconds_left() <= 0:
                raise EngineError(
                    "SGLang did not finish its requests in flight in time. Raise drain_timeout, "
                    "or give in_flight='keep' or 'abort'"
                )

    def load(self, step: int, seconds: float, before: Callable[[], None]) -> None:
        self.weights_invalid = True
        before()
        self._ask("load", max(seconds, LOAD_SECONDS), label=str(step))
        self.weights_invalid = False

    def resume(self) -> None:
        if self._must_resume:
            self._ask("resume")
            self._must_resume = False

    def check_adapter(self, name: str) -> None:
        self._ask("check_adapter", name=name)

    def stage_adapter(self, name: str, version: StagedVersion) -> None:
        text, tensors = adapter_files(version, "SGLang", {"use_rslora"})
        config = json.loads(text)
        if config.get("use_rslora"):  # SGLang always divides by the rank
            config["lora_alpha"] *= math.sqrt(config["r"])
        self._ask(
            "stage_adapter", LOAD_SECONDS, name=name, config=json.dumps(config), tensors=tensors
        )

    def commit_adapter(self, name: str, aborts: bool) -> None:
        self._ask("commit_adapter", name=name, aborts=aborts)

    def withdraw_adapter(self, name: str) -> None:
        self._ask("withdraw_adapter", name=name)

    def _ask(self, call: str, timeout: float = _SECONDS, **arguments: object) -> Any:
        try:
            with socket.socket(socket.AF_UNIX) as server:
                server.settimeout(timeout)
                server.connect(f"\0{self._socket}")
                server.sendall(framed({"call": call, **arguments}))
                with server.makefile("rb") as reader:
                    (size,) = LENGTH.unpack(reader.read(LENGTH.size))
                    answer = msgspec.msgpack.decode(reader.read(size))
        except (OSError, struct.error) as error:
            raise EngineError(
                f"SGLang's server has not answered the call {call}: {error}"
            ) from None
        if "error" in answer:
            raise EngineError(answer["error"])
        return answer["value"]


def _step_towards(deadline: Deadline) -> float:
    """A deadline can move, so it is read again after at most a second."""
    return min(max(deadline.seconds_left(), 0), 1)
