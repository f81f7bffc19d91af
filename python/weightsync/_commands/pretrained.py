"""Loads models and tokenizers, with errors that fit on a line."""

import os
from typing import Any

import transformers

from weightsync._errors import Error


def load_model(name: str, dtype: str) -> Any:
    transformers.utils.logging.disable_progress_bar()
    if name.startswith(("/", ".", "~")) and not os.path.isdir(name):
        raise Error(f"cannot load {name}: it is not a folder")
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    except Exception as error:  # each file format has exceptions of its own
        raise Error(f"cannot load {name}: {' '.join(str(error).split())}") from error


def load_tokenizer(name: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:
        raise Error(
            f"cannot load a tokenizer from {name}: {' '.join(str(error).split())}"
        ) from error
    # Given only a config, transformers makes a tokenizer with no vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise Error(f"{name} holds no tokenizer")
    return tokenizer


def chat_text(tokenizer: Any, messages: list[dict[str, str]]) -> tuple[str, bool]:
    """Returns the prompt for the next reply, and whether it still needs special tokens.

    A model with no chat template gets a plain transcript.
    """
    if tokenizer.chat_template is None:
        lines = [f"{message['role']}: {message['content']}\n" for message in messages]
        return "".join(lines) + "assistant:", True
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return text, False


def chat_tokens(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    text, needs_special_tokens = chat_text(tokenizer, messages)
    return list(tokenizer.encode(text, add_special_tokens=needs_special_tokens))
