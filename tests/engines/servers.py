"""Real vLLM and SGLang servers on loopback, from the environments that `./run engines` sets up."""

import contextlib
import ipaddress
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLUGIN = ("--weight-transfer-config", '{"backend": "weightsync"}')
ADMIN_KEY = "admin-key"
# Longer than two blocks of the prefix cache.
PROMPT = "The heron stood in the shallows and watched the boats go by. " * 22 + "Then it"
SETTINGS = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",  # PyTorch's threads spin when they share a core
    "PYTHONDONTWRITEBYTECODE": "",  # or each of an engine's processes compiles it again
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or each worker needs a NUMA node
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",
}
ENVIRONMENTS = Path(__file__).resolve().parents[2] / ".venv/engines"
IS_OWN_VLLM = not os.environ.get("VLLM_PYTHON")
VLLM_PYTHON = os.environ.get("VLLM_PYTHON") or ENVIRONMENTS / "vllm/bin/python"
SGLANG_PYTHON = ENVIRONMENTS / "sglang/bin/python"


def environment(*paths, **settings):
    """Returns an environment in which vLLM finds this checkout's weightsync, and `paths`."""
    own = {"CUDA_VISIBLE_DEVICES": "", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    if not IS_OWN_VLLM:
        own, paths = {}, (*paths, ENVIRONMENTS / "beside-vllm")
    return os.environ | SETTINGS | own | {"PYTHONPATH": ":".join(map(str, paths))} | settings


def has_plain_operators():
    """Whether vLLM uses the operators of cpu_vllm/. VLLM_PYTHON may name such a build too."""
    command = [VLLM_PYTHON, "-c", "import plain_cpu"]
    return subprocess.run(command, capture_output=True, timeout=60).returncode == 0


def small_llama(tokenizer, **changes):
    settings = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    settings |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    return transformers.LlamaConfig(
        vocab_size=len(tokenizer), architectures=["LlamaForCausalLM"], **settings | changes
    )


def small_experts(tokenizer):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
    return transformers.Qwen3MoeConfig(
        vocab_size=len(tokenizer), num_experts=4, num_experts_per_tok=2, **sizes
    )


def spans_of(reply):
    """The versions that made the tokens of one of vLLM's completions."""
    return [span["version"] for span in reply["choices"][0]["weight_versions"]]


def free_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        return held.getsockname()[1]


class Server:
    def __init__(self, url, log):
        self.url, self.log, self.headers = url, log, {}

    def open(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} | self.headers
        request = urllib.request.Request(self.url + path, data, headers)
        return urllib.request.urlopen(request, timeout=300)

    def ask(self, path, body=None):
        with self.open(path, body) as answer:
            return json.loads(answer.read() or "null")

    def complete(self, **options):
        body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 3}
        return self.ask("/v1/completions", body | options)

    def says(self, **options):
        """Its greedy tokens, and the log-probabilities of the likeliest."""
        found = self.complete(**options)["choices"][0]["logprobs"]
        return found["tokens"], found["top_logprobs"]


class Vllm(Server):
    def metric(self, name):
        with self.open("/metrics") as answer:
            values = re.findall(rf"^vllm:{name}{{.* (\S+)$", answer.read().decode(), re.MULTILINE)
        return sum(map(float, values))

    def is_paused(self):
        return self.ask("/is_paused")["is_paused"]

    def version(self):
        return self.ask("/weight_info")["weight_version"]

    @contextlib.contextmanager
    def slowed(self, seconds):
        """Each step takes so much longer. The requests that are left at the end are aborted."""
        self.ask("/collective_rpc", {"method": "slow_down", "args": [seconds]})
        try:
            yield
        finally:
            self.ask("/abort_requests", {})
            self.ask("/collective_rpc", {"method": "slow_down", "args": [0]})

    def sleep_and_forget(self):
        """On a CPU, a sleep frees nothing."""
        config = self.ask("/server_info?config_format=json")["vllm_config"]
        self.ask("/sleep?level=2", {})
        if config["device_config"]["device"] == "cpu":
            self.ask("/weight_checker", {"action": "reset"})
            self.ask("/collective_rpc", {"method": "zero_draft"})

    def parameters(self):
        """For each worker's process id: each parameter's address, bytes and checksum."""
        with tempfile.TemporaryDirectory() as folder:
            self.ask("/collective_rpc", {"method": "describe_parameters", "args": [folder]})
            return {int(f.stem): json.loads(f.read_text()) for f in Path(folder).iterdir()}

    def reload_weights(self, **source):
        self.ask("/collective_rpc", {"method": "reload_weights", "kwargs": source})

    def reload(self, folder=None):
        self.ask("/pause?mode=wait", {})
        self.reload_weights(**{"weights_path": str(folder)} if folder else {})
        self.ask("/resume", {})


class Sglang(Server):
    def version(self):
        return self.ask("/model_info")["weight_version"]

    def workers(self):
        return [json.loads(each.read_text()) for each in sorted(self.probe.glob("*.json"))]

    def fail(self, worker, phase, how="raise"):
        """The phase is "prepare" or "load_into", of the next version."""
        (self.probe / f"{phase}-{self.workers()[worker]['process']}").write_text(how)

    def checksums(self):
        """SGLang's own, of each tensor of each worker on the first pipeline stage."""
        ranks = self.ask("/weights_checker", {"action": "checksum"})["ranks"]
        return [each["checksums"] for each in ranks]

    def running(self):
        return self.ask("/v1/loads")["loads"][0]["num_running_reqs"]

    def generate(self, tokens):
        """Why the request ended, and the versions that made its tokens."""
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        told = self.ask("/generate", {"text": "Once", "sampling_params": sampling})["meta_info"]
        return told["finish_reason"]["type"], [span["version"] for span in told["weight_versions"]]

    @contextlib.contextmanager
    def released(self, *tags):
        """With no tags, all of its memory."""
        self.ask("/release_memory_occupation", {"tags": tags})
        try:
            yield
        finally:
            self.ask("/resume_memory_occupation", {"tags": tags})

    def why_it_cannot_be_captured(self):
        try:
            return self.ask("/checkpoint/status")["message"]
        except urllib.error.HTTPError as refusal:
            return json.load(refusal)["message"]

    @contextlib.contextmanager
    def slowed(self, seconds):
        """Each step takes so much longer. The requests that are left at the end are aborted."""
        self.ask("/slow_down", {"forward_sleep_time": seconds})
        try:
            yield
        finally:
            self.ask("/abort_request", {"abort_all": True})
            self.ask("/slow_down", {"forward_sleep_time": None})

    def is_paused(self):
        try:
            self.ask("/ready")
        except urllib.error.HTTPError:
            return True
        return False


def command_for(model, *flags, dtype="float32"):
    """Many CPUs are a hundred times as slow in bfloat16."""
    command = [VLLM_PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", model, f"--dtype={dtype}"]
    command += ["--max-model-len=1024", "--max-num-seqs=4", "--gpu-memory-utilization=0.2"]
    command += ["--enforce-eager", "--enable-prefix-caching", "--enable-prompt-tokens-details"]
    return [*command, "--worker-extension-cls=worker_extension.Extension", *flags]


def serving(model, *flags, dtype="float32", paths=(), port=None, **settings):
    settings = environment(Path(__file__).parent, *paths, **settings)
    return _started(Vllm, command_for(model, *flags, dtype=dtype), settings, "/health", port)


def sglang_command_for(model, *flags, dtype="float32"):
    command = [SGLANG_PYTHON, "-m", "sglang.launch_server", f"--model-path={model}"]
    command += [f"--dtype={dtype}", "--device=cpu", "--attention-backend=torch_native"]
    command += ["--disable-overlap-schedule", "--grammar-backend=none", "--max-total-tokens=2048"]
    return [*command, "--sleep-on-idle", *flags]  # or its scheduler spins on a core


def sglang_environment(**settings):
    own = {"CUDA_VISIBLE_DEVICES": "", "SGLANG_NCCL_SO_PATH": "/nonexistent"}
    own["SGLANG_CPU_OMP_THREADS_BIND"] = "0|1"  # or each worker needs a NUMA node
    return os.environ | SETTINGS | own | settings


@contextlib.contextmanager
def serving_sglang(
    model,
    *flags,
    dtype="float32",
    admin_key=ADMIN_KEY,
    plugin=False,
    port=None,
    health="/ready",
    **settings,
):
    flags += (f"--admin-api-key={admin_key}",) if admin_key else ()
    with tempfile.TemporaryDirectory() as folder:
        # PyTorch's TCP store would listen on every interface.
        own = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store", "PROBE": folder}
        own |= {"SGLANG_PLUGINS": "weightsync,probe"} if plugin else {}
        command = sglang_command_for(model, *flags, dtype=dtype)
        with _started(
            Sglang, command, sglang_environment(**own | settings), health, port
        ) as server:
            server.headers["Authorization"] = f"Bearer {admin_key}"
            server.probe = Path(folder)
            yield server


@contextlib.contextmanager
def _started(kind, command, settings, health, port):
    port = port or free_port()
    command = [*map(str, command), "--host=127.0.0.1", f"--port={port}"]
    with (
        tempfile.NamedTemporaryFile("w") as log,
        subprocess.Popen(
            command, stdout=log, stderr=log, env=settings, start_new_session=True
        ) as process,
    ):
        server = kind(f"http://127.0.0.1:{port}", Path(log.name))
        try:
            await_start(server, process, health)
            if IS_OWN_VLLM or kind is Sglang:
                _require_loopback(psutil.Process(process.pid))
            yield server
        except BaseException:
            print(server.log.read_text(errors="replace"))
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def await_start(server, process, health):
    deadline = time.monotonic() + 500
    while True:
        if process.poll() is not None or time.monotonic() > deadline:
            errors = re.findall(r"^\w*Error.*", server.log.read_text(errors="replace"), re.M)
            raise AssertionError(f"the engine did not start: {errors[:1]}")
        with contextlib.suppress(OSError):
            return server.ask(health)
        time.sleep(0.5)


def _require_loopback(process):
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in each.net_connections():
                if connection.status == psutil.CONN_LISTEN:
                    address = ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
                    assert address.is_loopback, f"{each.name()} listens on {connection.laddr}"
