"""Drives each swap from vLLM's worker 0, through vLLM's own routes.

As the trainer does not drive the swap, a trainer that dies never leaves vLLM paused.
"""

from collections.abc import Callable

from weightsync._native import Deadline, InFlight
from weightsync._vllm.routes import Routes

LOAD_SECONDS = 600  # a load that has begun should finish, even if the trainer has given up


class UpdateDriver:
    """Pauses vLLM, has all workers load the staged version, and resumes vLLM.

    Its methods run on the receiver's threads, one at a time. Two flags outlast an update:
    - `_must_resume`: this driver has paused vLLM. A pause that the user made is never resumed.
    - `weights_invalid`: a load has begun and not succeeded. vLLM stays paused until one does.
    """

    def __init__(self) -> None:
        self.routes = Routes()
        self._must_resume = self.weights_invalid = False

    def pause(self, in_flight: InFlight, deadline: Deadline) -> None:
        is_paused = self.routes.get("/is_paused")["is_paused"]
        self._must_resume |= not is_paused  # the user resumes a pause that the user made
        if is_paused and (self.weights_invalid or not self._must_resume):
            self.routes.server().extend_pause(in_flight, self.weights_invalid, deadline)
        else:
            self.routes.server().pause(in_flight, deadline)

    def load(self, seconds: float, before: Callable[[], None] | None = None) -> None:
        self.weights_invalid = True
        if before is not None:
            before()
        self.routes.ask_workers("load", max(seconds, LOAD_SECONDS))
        self.weights_invalid = False

    def label(self, step: int) -> None:
        self.routes.post("/update_weight_version", {"new_version": str(step)})

    def resume(self) -> None:
        if self._must_resume and not self.weights_invalid:
            self.routes.resume()
            self._must_resume = False
