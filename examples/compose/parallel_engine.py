"""One worker of a tensor-parallel engine. Start it with torchrun, on each of the engine's hosts.

The engine takes versions on port 8001. Worker 0 answers greedy completions on port 8000, one at a
time. It broadcasts each request, so all workers take the same pins in the same order.
"""

import contextlib
import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import torch
import torch.distributed as dist
import transformers

import weightsync

Request = tuple[list[int], int]  # the prompt's tokens, and how many tokens to add


class EngineWorker:
    def __init__(self, folder: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=transformers.distributed.DistributedConfig(tp_plan="auto")
        )
        self.receiver = weightsync.Receiver(self.model, listen="0.0.0.0:8001", data_port=8002)

    def parse(self, body: Any) -> Request:
        prompt, count = self.tokenizer.encode(body["prompt"]), int(body.get("max_tokens", 16))
        if not 0 < len(prompt) < len(prompt) + count <= self.model.config.max_position_embeddings:
            raise ValueError("give a prompt and a positive max_tokens that fit the model's context")
        return prompt, count

    def complete(self, request: Request | None = None) -> dict[str, Any]:
        """Runs worker 0's request, if it has one. All workers must call this together."""
        shared = [request]
        dist.broadcast_object_list(shared, src=0)
        if shared[0] is None:
            return {}
        prompt, count = shared[0]
        with self.receiver.pin() as version:
            (tokens,) = self.model.generate(
                torch.tensor([prompt]), max_new_tokens=count, do_sample=False, pad_token_id=0
            )
        text = self.tokenizer.decode(tokens[len(prompt) :], skip_special_tokens=True)
        return {"choices": [{"text": text}], "weight_version": {"first": version, "last": version}}


class CompletionServer(HTTPServer):
    worker: EngineWorker

    def service_actions(self) -> None:
        self.worker.complete()  # keeps the other workers' broadcast from timing out while idle


class CompletionHandler(BaseHTTPRequestHandler):
    server: CompletionServer
    timeout = 10

    def do_POST(self) -> None:
        worker = self.server.worker
        try:
            request = worker.parse(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        except (KeyError, TypeError, ValueError) as error:
            return self.reply(400, {"error": {"message": repr(error)}})
        try:
            self.reply(200, worker.complete(request))
        except weightsync.Error as error:
            self.reply(503, {"error": {"message": str(error)}})

    def reply(self, status: int, body: dict[str, Any]) -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def main(folder: str) -> None:
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        # The server listens before the engine reports its health.
        server = CompletionServer(("0.0.0.0", 8000), CompletionHandler)
        server.worker = EngineWorker(folder)
        server.serve_forever()
    else:
        worker = EngineWorker(folder)
        while True:
            with contextlib.suppress(weightsync.Error):  # a pin is refused on all workers or none
                worker.complete()


if __name__ == "__main__":
    main(sys.argv[1])
