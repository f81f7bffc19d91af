"""Real vLLM servers, from the environment whose Python is VLLM_PYTHON."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLUGIN = ("--weight-transfer-config", '{"backend": "weightsync"}')
# Longer than two blocks of the prefix cache.
PROMPT = "The heron stood in the shallows and watched the boats go by. " * 22 + "Then it"
SETTINGS = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or each worker needs a NUMA node
}


def environment(**settings):
    """In which vLLM's Python finds this checkout's weightsync."""
    return os.environ | SETTINGS | {"PYTHONPATH": os.environ["VLLM_PYTHONPATH"]} | settings


def small_llama(tokenizer):
    return transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        architectures=["LlamaForCausalLM"],
    )


def free_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        return held.getsockname()[1]


class Server:
    def __init__(self, url, log):
        self.url, self.log, self.headers = url, log, {}

    def ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | self.headers
        request = urllib.request.Request(self.url + path, data, headers)
        with urllib.request.urlopen(request, timeout=300) as answer:
            return json.loads(answer.read() or "null")

    def complete(self, **options):
        body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 3}
        return self.ask("/v1/completions", body | options)

    def says(self, **options):
        """Its greedy tokens, and the log-probabilities of the likeliest."""
        found = self.complete(**options)["choices"][0]["logprobs"]
        return found["tokens"], found["top_logprobs"]

    def sleep_and_forget(self):
        """On a CPU, a sleep frees nothing."""
        self.ask("/sleep?level=2", {})
        if not torch.cuda.is_available():
            self.ask("/weight_checker", {"action": "reset"})

    def reload(self, folder=None):
        given = {"weights_path": str(folder)} if folder else {}
        self.ask("/pause?mode=wait", {})
        self.ask("/collective_rpc", {"method": "reload_weights", "kwargs": given})
        self.ask("/resume", {})


@contextlib.contextmanager
def serving(model, *flags, dtype="float32", **settings):
    """Many CPUs are a hundred times as slow in bfloat16."""
    port = free_port()
    command = [os.environ["VLLM_PYTHON"], "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    command += ["--host=127.0.0.1", f"--port={port}", f"--dtype={dtype}", "--enforce-eager"]
    command += ["--max-model-len=1024", "--max-num-seqs=4", "--gpu-memory-utilization=0.2"]
    command += ["--enable-prefix-caching", "--enable-prompt-tokens-details", *map(str, flags)]
    with (
        tempfile.NamedTemporaryFile("w") as log,
        subprocess.Popen(
            command, stdout=log, stderr=log, env=environment(**settings), start_new_session=True
        ) as process,
    ):
        server = Server(f"http://127.0.0.1:{port}", Path(log.name))
        try:
            _await_start(server, process)
            yield server
        except BaseException:
            print(server.log.read_text(errors="replace"))
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _await_start(server, process):
    deadline = time.monotonic() + 500
    while True:
        assert process.poll() is None and time.monotonic() < deadline, "vLLM did not start"
        with contextlib.suppress(OSError):
            return server.ask("/health")
        time.sleep(0.5)
