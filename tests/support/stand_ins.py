"""Stand-ins for stock vLLM and SGLang, written from the sources of vLLM 0.35 and SGLang 1.0.1.

Each loads folders into a real transformers model. tests/engines has the real engines.
"""

import contextlib
import hashlib
import http.server
import json
import threading
import urllib.parse
from pathlib import Path

import safetensors.torch

from reference import bits

ADMIN_KEY = "admin-key"


class StandIn:
    def __init__(self, model, release, started_from="some/model"):
        self.model, self.release, self.path = model, release, str(started_from)
        self.version, self.is_paused, self.cache = "default", False, {"a prompt"}
        self.tokenizer, self.calls = self.path, []
        self.failing_loads = 0  # so many more fail, after their first tensor
        self.loads_nothing = False
        self.has_crashed = False  # it has touched weights whose memory was released
        self.flags = {}  # as its /server_info has them
        self.missing = set()  # routes

    def __enter__(self):
        engine = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                url = urllib.parse.urlsplit(self.path)
                text = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                given = dict(urllib.parse.parse_qsl(url.query)) | json.loads(text or "{}")
                key = self.headers.get("Authorization", "").removeprefix("Bearer ")
                status, answer = engine.refusal(url.path, key, given) or engine.answer(
                    self.command, url.path, given
                )
                body = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def refusal(self, path, key, given):
        return None

    def answer(self, method, path, given):
        route = getattr(self, method.lower() + path.replace("/", "_"), None)
        if route is None or path in self.missing:
            return 404, {"detail": "Not Found"}
        if method == "POST":
            self.calls.append((path, given))
        try:
            return 200, route(**given) or {}
        except Exception as error:
            return self.failure(error)

    def load(self, folder):
        self.path = folder
        files = sorted(Path(folder).glob("*.safetensors"))
        if not files:
            raise RuntimeError(f"Cannot find any model weights with `{folder}`")
        state = self.model.state_dict()
        for file in () if self.loads_nothing else files:
            for name, tensor in safetensors.torch.load_file(file).items():
                state[name].copy_(tensor)
                if self.failing_loads > 0:
                    self.failing_loads -= 1
                    raise RuntimeError("CUDA out of memory")

    def checksums(self):
        parameters = self.model.named_parameters()
        return {name: hashlib.sha256(bits(p).numpy()).hexdigest() for name, p in parameters}


class Vllm(StandIn):
    def __init__(self, model, release="0.35.0", **options):
        super().__init__(model, release, **options)
        self.sleep_level = 0
        self.quantization, self.hf_overrides = None, {}
        self.environment = {}
        self.worker_attributes = set()
        self.has_metrics = True

    def failure(self, error):
        return 500, {"error": {"message": str(error), "type": "InternalServerError", "code": 500}}

    def get_version(self):
        return {"version": self.release}

    def get_v1_models(self):
        return {"data": [{"id": self.path, "owned_by": "vllm"}]}

    def get_server_info(self, config_format):
        model = {"model": self.path, "tokenizer": self.tokenizer, "dtype": str(self.model.dtype)}
        model |= {"quantization": self.quantization, "hf_overrides": self.hf_overrides}
        config = {"model_config": model, "weight_transfer_config": None, "lora_config": None}
        return {"vllm_config": config | self.flags, "vllm_env": self.environment}

    def get_metrics(self):
        states = {"awake": 0, "weights_offloaded": 1, "discard_all": 2}
        values = {
            f'engine_sleep_state{{sleep_state="{state}"}}': self.sleep_level == level
            for state, level in states.items()
        }
        for name in ("num_requests_running", "num_requests_waiting", "num_preemptions_total"):
            values[f'{name}{{engine="0"}}'] = 0
        lines = (f"\nvllm:{name} {float(value)}" for name, value in values.items())
        return "".join(lines) if self.has_metrics else "\n"

    def get_weight_info(self):
        return {"weight_version": self.version}

    def get_is_paused(self):
        return {"is_paused": self.is_paused}

    def post_update_weight_version(self, new_version):
        self.version = new_version

    def post_sleep(self, level, mode):
        self.is_paused, self.sleep_level = True, max(self.sleep_level, int(level))

    def post_pause(self, mode, clear_cache):
        self.is_paused = True

    def post_wake_up(self, tags):
        if tags == "weights":
            self.is_paused, self.sleep_level = self.sleep_level > 0, 0
        else:
            self.is_paused = False

    def post_reset_prefix_cache(self, reset_running_requests, reset_external):
        self.cache.clear()
        return {"success": True}

    def post_reset_encoder_cache(self):
        pass

    def post_abort_requests(self):
        pass

    def post_collective_rpc(self, method, args=(), kwargs=None):
        if method == "__dir__":
            return {"results": [sorted(self.worker_attributes)]}
        if method == "__setattr__":
            return self.worker_attributes.add(args[0])
        if method == "__delattr__":
            return self.worker_attributes.remove(args[0])
        assert method == "reload_weights" and self.is_paused and self.sleep_level == 0
        return self.load(kwargs["weights_path"])

    def post_weight_checker(self, action):
        self.has_crashed |= self.sleep_level > 0
        return {"checksums": {f"dp0:pp0:pcp0:tp0:{k}": v for k, v in self.checksums().items()}}


class Sglang(StandIn):
    def __init__(self, model, release="1.0.1", **options):
        super().__init__(model, release, **options)
        self.admin_key, self.api_key = ADMIN_KEY, None
        self.released = set()  # tags of memory

    def refusal(self, path, key, given):
        if path == "/ready":
            return 503 if self.is_paused else 200, ""
        if not hasattr(self, "post" + path.replace("/", "_")):
            return None if self.api_key in (None, key) else (401, {"error": "Unauthorized"})
        if self.admin_key is None:
            return 403, {"error": "Forbidden"}
        if key != self.admin_key:
            return 401, {"error": "Unauthorized"}
        if path == "/update_weights_from_disk" and "model_path" not in given:
            return 400, {"object": "error", "message": "2 validation errors"}
        return None

    def failure(self, error):
        if "Cannot find any model weights" in str(error):
            return 400, {"success": False, "message": f"Failed to get weights iterator: {error}."}
        return 400, {"success": False, "message": f"Failed to update weights: {error}."}

    def get_model_info(self):
        return {"model_path": self.path, "weight_version": self.version}

    def post_update_weight_version(self, new_version, abort_all_requests):
        self.version = new_version

    def post_resume_memory_occupation(self, tags):
        self.released -= set(tags)

    def get_server_info(self, **_):
        dtype = str(self.model.dtype).removeprefix("torch.")
        told = {"model_path": self.tokenizer, "tokenizer_path": self.tokenizer}  # as at its start
        return told | {"tp_size": 1, "dtype": dtype, "version": self.release} | self.flags

    def post_pause_generation(self, mode):
        self.is_paused = True

    def post_flush_cache(self):
        self.cache.clear()

    def post_continue_generation(self):
        self.is_paused = False

    def post_update_weights_from_disk(
        self, model_path, weight_version, abort_all_requests, load_format, flush_cache
    ):
        self.has_crashed |= "weights" in self.released
        self.load(model_path)
        self.version = weight_version
        if flush_cache:
            self.cache.clear()
        return {"success": True, "message": "Succeeded to update model weights."}

    def post_weights_checker(self, action):
        self.has_crashed |= "weights" in self.released
        return {"success": True, "per_engine_checksum": str(hash(str(self.checksums())))}


@contextlib.contextmanager
def untouched(engine):
    before = engine.checksums(), engine.version, engine.is_paused
    yield
    assert (engine.checksums(), engine.version, engine.is_paused) == before
