"""The baseline: the loop that trainers run today. For each tensor it gathers, posts a description
to the engine, broadcasts over Gloo, and waits at a barrier.

It has every easy advantage: one kept-alive connection with no Nagle delay, a preallocated buffer in
the engine, and a cast before the broadcast, which halves the bytes.
"""

import datetime
import http.client
import http.server
import json
import logging
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from weightsync._commands.bench.workload import Case
from weightsync._model.sharding.fsdp1 import own_modules

_SECONDS = 120
_WRAPPERS = ("_fsdp_wrapped_module.", "base_model.model.", "base_layer.")


def pair(store: str, rank: int) -> Any:
    """Returns a two-member Gloo group, for one trainer rank and the engine."""
    timeout = datetime.timedelta(seconds=_SECONDS)
    return dist.ProcessGroupGloo(dist.FileStore(store, 2), rank, 2, timeout)


def listen(model: torch.nn.Module, store: str) -> int:
    """Starts a server that receives tensors into `model`, and returns its port."""
    parameters = {name: p.detach() for name, p in model.named_parameters()}
    buffer = torch.zeros(max(p.numel() for p in parameters.values()), dtype=torch.bfloat16)
    group: Any = None

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            told = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response_only(204)
            self.end_headers()
            target = parameters[told["name"]]
            received = buffer[: target.numel()].view(told["shape"])
            group.broadcast(received, 0).wait()
            target.copy_(received)
            group.barrier().wait()

    def serve() -> None:
        nonlocal group
        group = pair(store, 1)
        server.serve_forever()

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=serve, daemon=True).start()
    return server.server_port


class Loop:
    """The trainer's side of the loop. Every rank has one."""

    def __init__(self, model: Any, case: Case, port: int, store: str) -> None:
        # Merging DTensors on the CPU logs a notice, which would land in the middle of the table.
        logging.getLogger("torch.distributed.tensor._collective_utils").setLevel(logging.ERROR)
        self._model = model
        self._case = case
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_SECONDS)
        self._group = pair(store, 0) if dist.get_rank() == 0 else None

    @torch.no_grad()
    def sync(self) -> None:
        for name, tensor in self._gathered():
            if self._group is None:
                continue
            for wrapper in _WRAPPERS:
                name = name.replace(wrapper, "")
            body = json.dumps({"name": name, "dtype": "bfloat16", "shape": tensor.shape})
            self._connection.request("POST", "/update", body.encode())
            self._connection.getresponse().read()
            self._group.broadcast(tensor.bfloat16(), 0).wait()
            self._group.barrier().wait()

    def _gathered(self) -> Iterator[tuple[str, torch.Tensor]]:
        if self._case.fsdp == 2:
            for name, parameter in self._merged(self._model):
                yield name, parameter.full_tensor()
            return
        self._model.check_is_root()
        for prefix, unit in list(self._model.named_modules()):
            if isinstance(unit, FullyShardedDataParallel):
                with FullyShardedDataParallel.summon_full_params(
                    unit, recurse=False, writeback=False
                ):
                    for name, parameter in self._merged(unit.module):
                        yield f"{prefix}.{name}".lstrip("."), parameter

    def _merged(self, root: torch.nn.Module) -> Iterator[tuple[str, Any]]:
        """Yields the parameters outside nested FSDP1 units, while adapters are merged in place."""
        modules = list(own_modules(root))
        adapted: list[Any] = [module for _, module in modules if hasattr(module, "lora_A")]
        for layer in adapted:
            layer.merge()
        for prefix, module in modules:
            for name, parameter in module.named_parameters(prefix[:-1], recurse=False):
                if "lora_" not in name and "lm_head" not in name and "_flat_param" not in name:
                    yield name, parameter
        # FSDP1 needs no unmerge, because it discards the gathered copy that was merged into.
        for layer in adapted:
            layer.unmerge() if self._case.fsdp == 2 else layer.merged_adapters.clear()
