"""Sends requests to the engines while the trainer runs, and then checks the answers.

Each answer must equal what transformers computes from the checkpoint that the answer names, and the
engines must end up serving the last checkpoint.
"""

import argparse
import functools
import http.client
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any

import transformers

PROMPT, TOKENS = "The weights", 6
TIMEOUT = 900  # seconds for the trainer

Answer = tuple[int | None, str]  # the step, and the text


def ask(engine: str) -> Answer:
    connection = http.client.HTTPConnection(engine, timeout=60)
    try:
        body = {"prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0}
        connection.request("POST", "/v1/completions", json.dumps(body))
        reply = json.load(connection.getresponse())
    finally:
        connection.close()
    if "error" in reply:
        raise ConnectionError(reply["error"]["message"])
    if reply["weight_version"]["first"] != reply["weight_version"]["last"]:
        sys.exit(f"{engine} changed its weights within one answer")
    return reply["weight_version"]["last"], reply["choices"][0]["text"]


def keep_asking(engine: str, last: Path) -> list[Answer]:
    deadline = time.monotonic() + TIMEOUT
    answers, missed = [], 0
    while not last.exists():
        if time.monotonic() > deadline:
            sys.exit("the trainer did not finish")
        try:
            answers.append(ask(engine))
        except (OSError, http.client.HTTPException):
            missed += 1
            time.sleep(0.2)
    answers.append(ask(engine))
    versions = len({step for step, _ in answers})
    print(f"{engine}: {len(answers)} answers from {versions} versions, {missed} requests missed")
    return answers


@functools.cache
def expected(weights: Path, tokenizer: Any) -> str:
    model = transformers.AutoModelForCausalLM.from_pretrained(weights)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    tokens = model.generate(prompt, max_new_tokens=TOKENS, do_sample=False, pad_token_id=0)[0]
    return str(tokenizer.decode(tokens[prompt.shape[1] :], skip_special_tokens=True))


def main(folder: Path, engines: list[list[str]]) -> None:
    last = folder / "run/last"
    receivers, servers = zip(*engines, strict=True)
    with ThreadPoolExecutor(len(engines)) as pool:
        answers = dict(zip(servers, pool.map(keep_asking, servers, repeat(last)), strict=True))
    transformers.utils.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    for server in servers:
        for step, text in set(answers[server]):
            weights = folder / ("model" if step is None else f"run/step-{step}")
            if text != expected(weights, tokenizer):
                sys.exit(f"the answer {text!r} of {server} did not come from {weights}")
        texts = {text for _, text in answers[server]}
        print(f"{server}: all answers are right, and {len(texts)} differ", flush=True)
    for receiver in receivers:
        subprocess.run(["weightsync", "verify", str(last), receiver], check=True, timeout=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--engine",
        dest="engines",
        action="append",
        required=True,
        nargs=2,
        metavar=("RECEIVER", "COMPLETIONS"),
        help="the addresses at which an engine takes versions and answers requests",
    )
    main(**vars(parser.parse_args()))
