"""A user of the engine, who asks one question over and over."""

import http.client
import json
import threading
import urllib.parse

from weightsync._errors import Error

_REPLY_SECONDS = 120


def ask(url: str, question: str, max_tokens: int) -> tuple[str, str]:
    """Returns a description of the weights that answered, and the answer."""
    body = {
        "messages": [{"role": "user", "content": question}],
        "max_tokens": max_tokens,
        "temperature": 0,
    }
    connection = http.client.HTTPConnection(
        urllib.parse.urlsplit(url).netloc, timeout=_REPLY_SECONDS
    )
    try:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        reply = json.load(connection.getresponse())
    except (OSError, http.client.HTTPException) as error:
        raise Error(f"the engine did not answer: {error}") from error
    finally:
        connection.close()
    if "error" in reply:
        raise Error(f"the engine refused a request: {reply['error']['message']}")
    steps = dict.fromkeys(reply["weight_version"].values())
    weights = " to ".join("the start" if step is None else f"step {step}" for step in steps)
    return weights, reply["choices"][0]["message"]["content"]


class Client:
    """Asks on a background thread during its `with` block, and prints each answer that is new."""

    def __init__(self, url: str, question: str, max_tokens: int) -> None:
        self.answers: list[str] = []
        self._asked = (url, question, max_tokens)
        self._done = threading.Event()
        self._failure: Error | None = None
        self._thread = threading.Thread(target=self._keep_asking, daemon=True)

    def ask(self) -> None:
        weights, answer = ask(*self._asked)
        if answer not in self.answers[-1:]:
            print(f"    answer from {weights}: {answer.strip()!r}\n", end="", flush=True)
        self.answers.append(answer)

    def _keep_asking(self) -> None:
        try:
            while not self._done.wait(0.2):
                self.ask()
        except Error as error:
            self._failure = error

    def __enter__(self) -> "Client":
        self.ask()
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._done.set()
        if kind is None:
            self._thread.join()
            if self._failure is not None:
                raise self._failure
            self.ask()
