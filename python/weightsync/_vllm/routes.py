"""Calls from vLLM's worker 0 to vLLM's own HTTP server."""

import contextlib
import json
from typing import Any

from weightsync import _native
from weightsync._errors import EngineError, Error

_SECONDS = 60  # the timeout of a call that only waits for vLLM's current step to end


class Routes:
    """A client for vLLM's routes.

    The worker does not know its server's address. It tries the trainer's URL and the same port on
    loopback, and uses the first that reaches this very worker.
    """

    def __init__(self, candidates: list[_native.Vllm], name: str) -> None:
        self._candidates, self._name = candidates, name
        self._found: _native.Vllm | None = None

    def with_url(self, url: str, authorization: str) -> "Routes":
        token = authorization.removeprefix("Bearer ")
        urls = dict.fromkeys((url, f"http://127.0.0.1:{url.rpartition(':')[2]}"))
        return Routes([_native.Vllm(each, token) for each in urls], self._name)

    def server(self) -> _native.Vllm:
        if self._found is None:
            self._found = next(filter(self._reaches_this_worker, self._candidates), None)
        if self._found is None:
            raise EngineError(
                "vLLM's worker does not reach its own server at the trainer's URL, nor at that "
                "port on loopback. Give the trainer the address of this one server, with no proxy"
            )
        return self._found

    def _reaches_this_worker(self, server: _native.Vllm) -> bool:
        with contextlib.suppress(Error, LookupError, TypeError):
            answer = json.loads(server.ask("/collective_rpc", json.dumps(_call("name")), 10))
            return bool(answer["results"][0]["name"] == self._name)
        return False

    def get(self, path: str) -> Any:
        return self.post(path, None)

    def post(self, path: str, body: object, seconds: float = _SECONDS) -> Any:
        return json.loads(self.server().ask(path, json.dumps(body), seconds))

    def ask_workers(
        self, call: str, seconds: float = _SECONDS, **arguments: object
    ) -> list[dict[str, Any]]:
        reply = self.post("/collective_rpc", _call(call, **arguments), seconds)
        answers: list[dict[str, Any]] = reply["results"]
        for answer in answers:
            if "error" in answer:
                raise EngineError(answer["error"]["message"])
        return answers

    def resume(self) -> None:
        self.server().resume(_SECONDS)

    def tidy(self) -> None:
        """Tells the workers to drop old versions. If this fails, they do so after the next one."""
        with contextlib.suppress(Error):
            self.ask_workers("tidy")


def _call(call: str, **arguments: object) -> dict[str, Any]:
    return {"method": "weightsync", "args": [json.dumps({"call": call, **arguments})]}
