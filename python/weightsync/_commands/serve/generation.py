"""The decoding loop of one request."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from weightsync._commands.serve.request import Request
from weightsync._engine.receiver import Receiver

_IMPOSSIBLE = -9999.0  # the lowest log-probability, as JSON has no infinity
# The name of the cache argument depends on the model and the release of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Generation:
    """Generates one request's tokens. Its fields are complete once `pieces` has ended."""

    def __init__(self, request: Request, model: Any, tokenizer: Any) -> None:
        self.request = request
        self.tokens: list[int] = []
        # For each token, the log-probabilities that were asked for.
        self._logprobs: list[dict[int, float]] = []
        self.versions: list[int | None] = []  # the version that computed each token
        self.version_id: str | None = None  # of the last token's version
        self.finish_reason = "length"
        self._model = model
        self._tokenizer = tokenizer
        ends = model.generation_config.eos_token_id
        self._ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._unseen = request.prompt  # the tokens that the model's cache does not have
        self._inputs: dict[str, Any] = {}
        takes = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in takes), "")
        if "logits_to_keep" in takes:
            self._inputs["logits_to_keep"] = 1
        self._random = torch.Generator()
        self._random.manual_seed(self._random.seed() if request.seed is None else request.seed)

    def pieces(
        self, receiver: Receiver, pins_tokens: bool, check: Callable[[], None]
    ) -> Iterator[str]:
        """Yields the text as it becomes final. `check` runs before each token, and may raise."""
        stops = self.request.stop
        text, sent = "", 0
        with contextlib.nullcontext() if pins_tokens else receiver.pin():
            while len(self.tokens) < self.request.max_tokens:
                check()
                with receiver.pin() as version:
                    self.tokens.append(self._next_token())
                    self.versions.append(version)
                    self.version_id = receiver.version_id
                if self.tokens[-1] in self._ends:
                    self.finish_reason = "stop"
                    break
                text = self._text()
                if found := [text.index(stop) for stop in stops if stop in text]:
                    text, self.finish_reason = text[: min(found)], "stop"
                    break
                # The end may be half of a character, or the start of a stop string.
                final = len(text.rstrip("\ufffd")) - max(map(len, stops), default=1) + 1
                if final > sent:
                    yield text[sent:final]
                    sent = final
        if text[sent:]:
            yield text[sent:]

    def logprobs(self) -> dict[str, Any] | None:
        """Returns the model's log-probabilities, before temperature and top_p are applied."""
        if self.request.logprobs is None:
            return None
        decode = self._tokenizer.decode
        texts = [decode([token]) for token in self.tokens]
        return {  # if tokens decode to the same text, top_logprobs keeps the likeliest
            "tokens": texts,
            "text_offset": [0, *itertools.accumulate(map(len, texts[:-1]))],
            "token_logprobs": [of[t] for t, of in zip(self.tokens, self._logprobs, strict=True)],
            "top_logprobs": [
                {decode([t]): of[t] for t in sorted(of, key=of.__getitem__)}
                for of in self._logprobs
            ],
        }

    def _text(self) -> str:
        # Decoded alone, the first token would lose its leading space in some tokenizers.
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        prompt_tail = list(self.request.prompt[-4:])
        before = self._tokenizer.decode(prompt_tail, **options)
        whole: str = self._tokenizer.decode(prompt_tail + self.tokens, **options)
        return whole[len(before) :]

    @torch.no_grad()
    def _next_token(self) -> int:
        unseen = torch.tensor([list(self._unseen)], device=self._model.device)
        output = self._model(input_ids=unseen, **self._inputs, use_cache=True)
        logits = output.logits[0, -1].cpu().double()
        token = self._sample(logits)
        if self.request.logprobs is not None:
            chances = logits.log_softmax(0).clamp(min=_IMPOSSIBLE)
            likeliest = chances.topk(min(self.request.logprobs, len(chances))).indices.tolist()
            self._logprobs.append({each: float(chances[each]) for each in [*likeliest, token]})
        cache = output.get(self._cache_name)
        self._unseen = [token] if cache is not None else [*self._unseen, token]
        if cache is not None:
            self._inputs[self._cache_name] = cache
        return token

    def _sample(self, logits: torch.Tensor) -> int:
        if self.request.temperature == 0:
            return int(logits.argmax())
        chances = ((logits - logits.max()) / self.request.temperature).softmax(0)
        if self.request.top_p < 1:
            ranked, order = chances.sort(descending=True)
            chances[order[1:][ranked.cumsum(0)[:-1] >= self.request.top_p]] = 0
        return int(torch.multinomial(chances, 1, generator=self._random))
