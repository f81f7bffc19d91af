"""Controls vLLM from its worker 0, through vLLM's own routes."""

import dataclasses
from collections.abc import Callable
from typing import Any

from vllm.utils.network_utils import get_ip

from weightsync._engine.loaders import StagedVersion
from weightsync._native import Deadline, InFlight
from weightsync._plugin import receivers
from weightsync._plugin.driver import LOAD_SECONDS, Driver
from weightsync._vllm.adapter import Adapter
from weightsync._vllm.routes import Routes


class UpdateDriver(Driver):
    """`_must_resume` says that this driver has paused vLLM. It never ends the user's own pause."""

    engine = "vLLM"

    def __init__(self) -> None:
        self.routes = Routes()
        self._must_resume = False
        # For each name, its versions by path, for as long as vLLM may read them.
        self._adapters: dict[str, dict[str, Adapter]] = {}

    def note_trainer(self, request: dict[str, Any]) -> None:
        self.routes = self.routes.with_url(request["url"], request["token"])

    def count_workers(self) -> int:
        """A replica of a dense model does not know how many there are, but the server does."""
        config = self.routes.get("/server_info?config_format=json")["vllm_config"]
        parallel = config["parallel_config"]
        replicas = parallel["data_parallel_size"]
        if parallel["data_parallel_hybrid_lb"]:
            replicas = parallel["data_parallel_size_local"]
        return int(
            parallel["world_size"] * (1 if parallel["data_parallel_external_lb"] else replicas)
        )

    def host_address(self) -> str:
        return str(get_ip())

    def require_one_host(self) -> None:
        self.routes.ask_workers("require_host", host=receivers.host_identity())

    def open_receivers(self, opening: receivers.Opening) -> None:
        self.routes.ask_workers("open", opening=dataclasses.asdict(opening))

    def pause(self, in_flight: InFlight, deadline: Deadline) -> None:
        is_paused = self.routes.get("/is_paused")["is_paused"]
        self._must_resume |= not is_paused
        if is_paused and (self.weights_invalid or not self._must_resume):
            self.routes.server().extend_pause(in_flight, self.weights_invalid, deadline)
        else:
            self.routes.server().pause(in_flight, deadline)

    def load(self, step: int, seconds: float, before: Callable[[], None]) -> None:
        self.weights_invalid = True
        before()
        self.routes.ask_workers("load", max(seconds, LOAD_SECONDS))
        self.weights_invalid = False
        self.label(step)

    def label(self, step: int) -> None:
        self.routes.post("/update_weight_version", {"new_version": str(step)})

    def resume(self) -> None:
        if self._must_resume and not self.weights_invalid:
            self.routes.resume()
            self._must_resume = False

    def check_adapter(self, name: str) -> None:
        self.routes.ask_adapters("check", name)
        self.routes.ask_workers("require_host", host=receivers.host_identity(), for_adapter=True)

    def stage_adapter(self, name: str, version: StagedVersion) -> None:
        adapter = Adapter(version)
        self._adapters.setdefault(name, {})[adapter.path] = adapter
        self._ask_adapters("stage", name, path=adapter.path)

    def commit_adapter(self, name: str, aborts: bool) -> None:
        self._ask_adapters("commit", name, aborts=aborts)

    def withdraw_adapter(self, name: str) -> None:
        self.routes.ask_adapters("withdraw", name)

    def _ask_adapters(self, call: str, name: str, **arguments: object) -> None:
        in_use = self.routes.ask_adapters(call, name, LOAD_SECONDS, **arguments)
        held = self._adapters[name]
        self._adapters[name] = {path: each for path, each in held.items() if path in in_use}
