"""Adds OpenAI's completion routes to the receiver's own routes."""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from weightsync._commands.serve.generation import Generation
from weightsync._commands.serve.request import BadRequest, parse
from weightsync._engine.receiver import Receiver, Reply
from weightsync._errors import Error

# More concurrent requests would only share the same cores, and hold their pins for longer.
_MOST_AT_ONCE = 4
_QUEUE_SECONDS = 600
_DEFAULT_CONTEXT = 2048


class Engine(Receiver):
    """A Receiver that also answers completion requests, on its HTTP server's threads.

    One request at a time is parsed, and up to _MOST_AT_ONCE generate. Each forward pass runs under
    a pin, so the weights never change during it.
    """

    def __init__(
        self, name: str, model: Any, tokenizer: Any, *, pins_tokens: bool, **options: Any
    ) -> None:
        self._name = name
        self._model = model
        self._tokenizer = tokenizer
        self._pins_tokens = pins_tokens
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        config = model.config.get_text_config()
        self._context = getattr(config, "max_position_embeddings", None) or _DEFAULT_CONTEXT
        self._started = int(time.time())
        self._generating = threading.Semaphore(_MOST_AT_ONCE)
        self._parsing = threading.Semaphore(1)  # limits the memory that tokenizing takes
        self._stopping = False
        self._routes = self._answer
        super().__init__(model, **options)

    def close(self) -> None:
        self._stopping = True  # fails the requests in progress, which closing waits for
        super().close()

    def _answer(self, method: str, path: bytes, body: bytes) -> Reply | None:
        path = path.rstrip(b"/")
        if (method, path) == ("GET", b"/v1/models"):
            card = {"id": self._name, "object": "model", "created": self._started, "owned_by": ""}
            return 200, json.dumps({"object": "list", "data": [card]})
        if method != "POST" or path not in (b"/v1/completions", b"/v1/chat/completions"):
            return None
        try:
            return 200, self._complete(body, is_chat=path == b"/v1/chat/completions")
        except Error as error:
            return 400 if isinstance(error, BadRequest) else 503, _error_json(error)

    def _complete(self, body: bytes, is_chat: bool) -> str | Iterator[str]:
        if self._tokenizer is None:
            raise BadRequest("the engine has no tokenizer. Start it with --tokenizer")
        with self._acquired(self._parsing):
            request = parse(body, is_chat, self._tokenizer, self._vocabulary, self._context)
        generation = Generation(request, self._model, self._tokenizer)
        kind = "chat.completion" if is_chat else "text_completion"
        head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if is_chat and request.stream else kind,
            "created": int(time.time()),
            "model": self._name,
        }
        field = ("delta" if request.stream else "message") if is_chat else "text"
        if request.stream:
            return self._events(generation, head, field)
        return _reply(generation, head, field, "".join(self._pieces(generation)), is_last=True)

    def _events(self, generation: Generation, head: dict[str, Any], field: str) -> Iterator[str]:
        try:
            for piece in self._pieces(generation):
                yield f"data: {_reply(generation, head, field, piece, is_last=False)}\n\n"
            yield f"data: {_reply(generation, head, field, '', is_last=True)}\n\n"
        except Error as error:
            yield f"data: {_error_json(error)}\n\n"
        yield "data: [DONE]\n\n"

    def _pieces(self, generation: Generation) -> Iterator[str]:
        with self._acquired(self._generating):
            yield from generation.pieces(self, self._pins_tokens, self._require_running)

    @contextlib.contextmanager
    def _acquired(self, semaphore: threading.Semaphore) -> Iterator[None]:
        if not semaphore.acquire(timeout=_QUEUE_SECONDS):
            raise Error(f"the request waited {_QUEUE_SECONDS} s behind others")
        try:
            self._require_running()
            yield
        finally:
            semaphore.release()

    def _require_running(self) -> None:
        if self._stopping:
            raise Error("the engine is shutting down")


def _reply(done: Generation, head: dict[str, Any], field: str, text: str, is_last: bool) -> str:
    choice: dict[str, Any] = {
        "index": 0,
        field: text if field == "text" else {"role": "assistant", "content": text},
        "logprobs": done.logprobs(),
        "finish_reason": done.finish_reason if is_last else None,
    }
    if done.request.return_token_ids:
        choice["token_ids"] = done.tokens
    given, made = len(done.request.prompt), len(done.tokens)
    usage = {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
    tail = {
        "choices": [choice],
        "usage": usage if is_last else None,
        "system_fingerprint": done.version_id,
        "weight_version": {"first": done.versions[0], "last": done.versions[-1]},
    }
    return json.dumps(head | tail)


def _error_json(error: Error) -> str:
    kind = "invalid_request_error" if isinstance(error, BadRequest) else "server_error"
    return json.dumps({"error": {"type": kind, "message": str(error)}})
