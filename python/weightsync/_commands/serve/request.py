"""Reads and checks the body of a completion request."""

import array
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from weightsync import _native
from weightsync._commands.pretrained import chat_text
from weightsync._errors import Error

_LARGEST_BODY = 4 << 20
_JSON_VALUES_FOR_A_TOKEN = 2  # a chat message has more values than tokens
_OTHER_JSON_VALUES = 10_000
_PIECE = 1 << 15  # characters that are tokenized at once, to count a long prompt's tokens
# How many extra tokens a cut between two pieces may add to that count.
_TOKENS_FOR_A_CUT = 16
_MOST_STOPS = 16
_MOST_LOGPROBS = 20

# Ignoring one of these fields would give a wrong answer, so only its neutral value is accepted.
_NOT_SUPPORTED = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "suffix": "",
    "tools": [],
    "response_format": {"type": "text"},
}


class BadRequest(Error):
    """An error in the client's request, which gets the status 400."""


@dataclasses.dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_tokens: int
    temperature: float
    top_p: float
    seed: int | None
    stop: list[str]
    stream: bool
    logprobs: int | None  # how many of the likeliest tokens to report, besides the sampled one
    return_token_ids: bool


def parse(body: bytes, is_chat: bool, tokenizer: Any, vocabulary: int, context: int) -> Request:
    if len(body) > _LARGEST_BODY:
        raise BadRequest(f"the request is over {_LARGEST_BODY >> 20} MiB")
    values = _native.count_json_values(body)
    if values > _JSON_VALUES_FOR_A_TOKEN * context + _OTHER_JSON_VALUES:
        raise BadRequest(
            f"the request has {values} JSON values, which is too many for the model's context of "
            f"{context} tokens"
        )
    try:
        given = json.loads(body.decode("utf-8-sig"))  # the count above is right only for UTF-8
        json.dumps(given, ensure_ascii=False).encode()  # a lone surrogate is not text
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"the request is not JSON text: {error}") from error
    if not isinstance(given, dict):
        raise BadRequest("the request must be a JSON object")
    given = {name: value for name, value in given.items() if value is not None}
    for name, neutral in _NOT_SUPPORTED.items():
        if given.get(name, neutral) != neutral:
            raise BadRequest(f"{name} is not supported")

    read = _chat_prompt if is_chat else _text_prompt
    prompt = read(given.get("messages" if is_chat else "prompt"), tokenizer, context)
    if not prompt:
        raise BadRequest("the prompt is empty")
    if not all(0 <= token < vocabulary for token in prompt):
        raise BadRequest(f"the prompt has a token outside the model's {vocabulary}")
    free_tokens = context - len(prompt)
    if free_tokens < 1:
        raise BadRequest(f"the prompt has {len(prompt)} tokens, and the model's context {context}")
    limit = "max_completion_tokens" if "max_completion_tokens" in given else "max_tokens"

    stop = given.get("stop", [])
    stop = stop if isinstance(stop, list) else [stop]
    if len(stop) > _MOST_STOPS or not all(isinstance(text, str) and text for text in stop):
        raise BadRequest(f"stop must be a string, or a list of up to {_MOST_STOPS}, none empty")
    for flag in ("stream", "return_token_ids"):
        if not isinstance(given.get(flag, False), bool):
            raise BadRequest(f"{flag} must be true or false")
    if given.get("logprobs") is False:
        del given["logprobs"]
    if "logprobs" in given and is_chat:
        raise BadRequest("logprobs is not supported in a chat. Use /v1/completions")
    if given.get("stream") and ("logprobs" in given or given.get("return_token_ids")):
        raise BadRequest("logprobs and return_token_ids are not supported with stream")
    return Request(
        prompt=array.array("i", prompt),  # a tenth of a list's memory, while the request waits
        max_tokens=_number(
            given, limit, int, 1, free_tokens, free_tokens if is_chat else min(16, free_tokens)
        ),
        temperature=_number(given, "temperature", float, 0, 2, 1),
        top_p=_number(given, "top_p", float, 0, 1, 1),
        seed=_number(given, "seed", int, -(2**63), 2**63 - 1, None),
        stop=stop,
        stream=given.get("stream", False),
        logprobs=_number(given, "logprobs", int, 0, _MOST_LOGPROBS, None),
        return_token_ids=given.get("return_token_ids", False),
    )


def _number(given: dict[str, Any], name: str, kind: type, low: int, high: int, default: Any) -> Any:
    if name not in given:
        return default
    if type(given[name]) not in (int, kind) or not low <= given[name] <= high:
        what = "a whole number" if kind is int else "a number"
        raise BadRequest(f"{name} must be {what} from {low} to {high}")
    return given[name]


def _tokens_of(text: str, needs_special_tokens: bool, tokenizer: Any, context: int) -> list[int]:
    """Tokenizes a prompt, after checking piece by piece that a long one may fit the context.

    A tokenizer needs hundreds of bytes of memory for each token.
    """
    least = 0
    for start in range(0, len(text) if len(text) > _PIECE else 0, _PIECE):
        piece = tokenizer.encode(text[start : start + _PIECE], add_special_tokens=False)
        least += len(piece) - _TOKENS_FOR_A_CUT
        if least > context:
            raise BadRequest(
                f"the prompt has over {least} tokens, and the model's context {context}"
            )
    return list(tokenizer.encode(text, add_special_tokens=needs_special_tokens))


def _text_prompt(prompt: object, tokenizer: Any, context: int) -> list[int]:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        return _tokens_of(prompt, True, tokenizer, context)
    if isinstance(prompt, list) and all(type(token) is int for token in prompt):
        return prompt
    raise BadRequest("prompt must be one string, or one list of token ids")


def _chat_prompt(messages: Any, tokenizer: Any, context: int) -> list[int]:
    plain = []
    try:
        for message in messages:
            content = message["content"]
            text = content if isinstance(content, str) else "".join(p["text"] for p in content)
            plain.append({"role": str(message["role"]), "content": text})
    except (TypeError, LookupError):
        plain = []
    if not plain:
        raise BadRequest("messages must be a list of objects, each with a role and text content")
    try:
        text, needs_special_tokens = chat_text(tokenizer, plain)
    except Exception as error:  # a template may raise anything
        raise BadRequest(f"the model's chat template refuses the messages: {error}") from error
    return _tokens_of(text, needs_special_tokens, tokenizer, context)
