"""Sends requests to the engines while the trainer runs, and then checks the answers.

Each answer must equal what transformers computes from the checkpoint that the answer names, and the
engines must end up serving the last checkpoint.
"""

import http.client
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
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


def expected(weights: Path, tokenizer: Any) -> str:
    model = transformers.AutoModelForCausalLM.from_pretrained(weights)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    tokens = model.generate(prompt, max_new_tokens=TOKENS, do_sample=False, pad_token_id=0)[0]
    return str(tokenizer.decode(tokens[prompt.shape[1] :], skip_special_tokens=True))


def main(folder: Path, engines: list[str]) -> None:
    last = folder / "run/last"
    with ThreadPoolExecutor(len(engines)) as pool:
        answers = set().union(*pool.map(keep_asking, engines, [last] * len(engines)))
    transformers.utils.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    for step, text in answers:
        weights = folder / ("model" if step is None else f"run/step-{step}")
        if text != expected(weights, tokenizer):
            sys.exit(f"the answer {text!r} did not come from {weights}")
    print(f"All answers are right, and {len({text for _, text in answers})} differ", flush=True)
    for engine in engines:
        subprocess.run(["weightsync", "verify", str(last), engine], check=True, timeout=120)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
