"""Calls from vLLM's worker 0 to vLLM's own HTTP server."""

import contextlib
import copy
import json
import secrets
from typing import Any, NamedTuple

from vllm import envs

from weightsync import _native
from weightsync._errors import EngineError, Error

ADAPTERS_ROUTE = "/weightsync/adapters"
_SECONDS = 60  # the timeout of a call that only waits for vLLM's current step to end


class _Clients(NamedTuple):
    control: _native.Vllm
    public: _native.Vllm  # for the routes under /v1, which vLLM's API key guards
    own: _native.Vllm  # for the route that endpoints.py has even in dev mode


class Routes:
    """A client for vLLM's routes.

    The worker does not know its server's address. In dev mode it tries the trainer's URL and the
    same port on loopback, and uses the first that reaches this very worker. Otherwise endpoints.py
    gives it the URL, and admits it by its `secret`.
    """

    def __init__(self) -> None:
        self.name, self.secret = secrets.token_hex(16), secrets.token_hex(16)
        self._candidates: list[_Clients] = []
        self._found: _Clients | None = None

    def with_url(self, url: str, authorization: str) -> "Routes":
        token = authorization.removeprefix("Bearer ")
        urls, key = [url], self.secret
        if envs.VLLM_SERVER_DEV_MODE:
            urls, key = [url, f"http://127.0.0.1:{url.rpartition(':')[2]}"], token
        routes = copy.copy(self)
        routes._found, routes._candidates = (
            None,
            [
                _Clients(*(_native.Vllm(each, bearer) for bearer in (key, token, self.secret)))
                for each in dict.fromkeys(urls)
            ],
        )
        return routes

    def server(self) -> _native.Vllm:
        return self._clients().control

    def _clients(self) -> _Clients:
        if self._found is None:
            reached = (each for each in self._candidates if self._reaches_this_worker(each.control))
            self._found = next(reached, None)
        if self._found is None:
            raise EngineError(
                "vLLM's worker does not reach its own server at the trainer's URL, nor at that "
                "port on loopback. Give the trainer the address of this one server, with no proxy"
            )
        return self._found

    def _reaches_this_worker(self, server: _native.Vllm) -> bool:
        with contextlib.suppress(Error, LookupError, TypeError):
            answer = json.loads(server.ask("/collective_rpc", json.dumps(_call("name")), 10))
            return bool(answer["results"][0]["name"] == self.name)
        return False

    def get(self, path: str) -> Any:
        return self.post(path, None)

    def post(self, path: str, body: object, seconds: float = _SECONDS) -> Any:
        client = self._clients().public if path.startswith("/v1/") else self.server()
        return json.loads(client.ask(path, json.dumps(body), seconds))

    def ask_workers(
        self, call: str, seconds: float = _SECONDS, **arguments: object
    ) -> list[dict[str, Any]]:
        reply = self.post("/collective_rpc", _call(call, **arguments), seconds)
        answers: list[dict[str, Any]] = reply["results"]
        for answer in answers:
            if "error" in answer:
                raise EngineError(answer["error"]["message"])
        return answers

    def ask_adapters(
        self, call: str, name: str, seconds: float = _SECONDS, **arguments: object
    ) -> list[str]:
        """Calls the AdapterTable, and returns the paths of the versions that are in use."""
        body = json.dumps({"call": call, "name": name, **arguments})
        try:
            answer = json.loads(self._clients().own.ask(ADAPTERS_ROUTE, body, seconds))
        except EngineError as error:
            if "HTTP 404" in str(error):
                raise EngineError("serve_as needs VLLM_PLUGINS=weightsync for vLLM") from None
            raise
        if "error" in answer:
            raise EngineError(answer["error"])
        return list(answer["in_use"])

    def resume(self) -> None:
        self.server().resume(_SECONDS)

    def tidy(self) -> None:
        """Tells the workers to drop old versions. If this fails, they do so after the next one."""
        with contextlib.suppress(Error):
            self.ask_workers("tidy")


def _call(call: str, **arguments: object) -> dict[str, Any]:
    return {"method": "weightsync", "args": [json.dumps({"call": call, **arguments})]}
