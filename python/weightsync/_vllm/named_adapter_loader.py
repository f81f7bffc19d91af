"""The loader of an adapter that a publisher serves under a name of its own, with `serve_as`."""

from weightsync._engine.loaders import Loader, StagedVersion
from weightsync._errors import EngineError
from weightsync._native import Deadline, InFlight
from weightsync._vllm.adapter import Adapter
from weightsync._vllm.shared_loader import SharedLoader
from weightsync._vllm.update_driver import LOAD_SECONDS, UpdateDriver


class NamedAdapterLoader(Loader):
    """Runs in worker 0, on the threads of this adapter's own receiver. It never pauses vLLM."""

    def __init__(self, name: str, base: SharedLoader, driver: UpdateDriver) -> None:
        super().__init__(base.manifest)
        self.config, self._name, self._base, self._driver = base.config, name, base, driver
        self._versions: dict[str, Adapter] = {}  # by path, for as long as vLLM may read them
        self._base_digests: list[str] = []  # of the staged version
        self._aborts = False

    def stage(self, version: StagedVersion) -> None:
        if version.adapter is None:
            raise EngineError("serve_as is for an adapter. Publish it with merge=False")
        self._base.require_base_of_adapter(version.digests)
        self._base_digests = version.digests[: len(self.manifest)]
        adapter = Adapter(version, *version.adapter)
        self._versions[adapter.path] = adapter
        self._ask("stage", path=adapter.path)

    def pause(self, in_flight: InFlight, deadline: Deadline) -> None:
        self._aborts = in_flight == InFlight.ABORT

    def load(self, step: int, seconds: float) -> None:
        with self._base.serving_adapter(self._name, self._base_digests):
            self._ask("commit", aborts=self._aborts)

    def _ask(self, call: str, **arguments: object) -> None:
        in_use = self._driver.routes.ask_adapters(call, self._name, LOAD_SECONDS, **arguments)
        self._versions = {path: each for path, each in self._versions.items() if path in in_use}
