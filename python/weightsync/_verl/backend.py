"""Registers the backend, and gives verl's manager its own order of a sync for that backend."""

import asyncio
import functools
import inspect
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import ray
import torch
from verl.checkpoint_engine import base
from verl.utils.device import get_device_name
from verl.utils.ray_utils import auto_await

from weightsync._errors import Error
from weightsync._verl.actor import Actor
from weightsync._verl.host_copy import Address, HostCopy, Layout, mapped

NAME = "weightsync"


class Backend(base.CheckpointEngine):  # type: ignore[misc]
    """Each actor worker and each rollout worker has one. `_sync` calls its methods by name."""

    def __init__(self, bucket_size: int, is_master: bool | None = None, **options: Any) -> None:
        """verl passes `is_master` only on an actor worker."""
        self._copy: HostCopy | None = None
        self._mapped: dict[str, torch.Tensor] = {}
        if is_master is not None:
            self._actor = Actor(_worker_that_calls(), options)

    def layout(self) -> tuple[Layout, str] | None:
        layout = self._actor.layout()
        return layout if torch.distributed.get_rank() == 0 else None

    def publish(self, urls: list[str] | None, token: str | None, step: int | None) -> None:
        self._actor.publish(urls, token, step)

    def prepare(self) -> dict[str, Any]:
        """Returns this rollout worker's node, and the address of the node's copy if it has that."""
        node = ray.get_runtime_context().get_node_id()
        return {"node": node, "address": self._copy and self._copy.address}

    def open_copy(self, layout: Layout, token: str) -> Address:
        self._copy = HostCopy(layout, ray.util.get_node_ip_address(), token)
        return self._copy.address

    def map_copy(self, address: Address, layout: Layout) -> None:
        self._mapped = mapped(address.path, layout)

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        device = get_device_name()
        for name, tensor in self._mapped.items():
            yield name, tensor.to(device)

    def _refuse(self, *arguments: Any, **options: Any) -> Any:
        raise Error("the weightsync backend needs CheckpointEngineManager.update_weights to run it")

    build_topology = init_process_group = finalize = send_weights = _refuse


def _worker_that_calls() -> Any:
    """verl gives a backend only gathered tensors, so this finds the training engine."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        worker = frame.f_locals.get("self")
        if hasattr(getattr(worker, "actor", None), "engine"):
            return worker
    raise Error("weightsync cannot find the training engine in this release of verl")


async def _call(workers: Sequence[Any], method: str, *arguments: Any) -> list[Any]:
    calls = (each.execute_checkpoint_engine.remote(method, *arguments) for each in workers)
    return list(await asyncio.gather(*calls))


async def _call_actors(group: Any, *arguments: Any) -> list[Any]:
    calls = group.execute_checkpoint_engine(*([each] * group.world_size for each in arguments))
    return list(await asyncio.gather(*calls))


async def _open_copies(manager: Any, workers: list[Any]) -> tuple[list[str], str]:
    """Gives each node a copy, and returns the copies' URLs and their token.

    It does nothing while the workers stay the same, because a large model's layout is megabytes.
    """
    known, urls, token = vars(manager).get("_weightsync", (None, [], ""))
    if known == workers:
        return urls, token
    layout, token = (await _call_actors(manager.actor_wg, "layout"))[0]
    nodes: dict[str, list[tuple[Any, Address | None]]] = {}
    for worker, found in zip(workers, await _call(workers, "prepare"), strict=True):
        nodes.setdefault(found["node"], []).append((worker, found["address"]))

    async def open_on(node: list[tuple[Any, Address | None]]) -> str:
        address = next((address for _, address in node if address), None)
        address = address or (await _call([node[0][0]], "open_copy", layout, token))[0]
        await _call([worker for worker, _ in node], "map_copy", address, layout)
        return address.url

    urls = sorted(await asyncio.gather(*map(open_on, nodes.values())))
    manager._weightsync = workers, urls, token
    return urls, token


async def _sync(manager: Any, global_steps: int | None) -> dict[str, float]:
    workers = [worker for replica in manager.replicas for worker in replica.workers]
    began = time.monotonic()
    urls, token = await _open_copies(manager, workers)
    await _call_actors(manager.actor_wg, "publish", urls, token, global_steps)
    staged = time.monotonic()
    await manager.abort_replicas()
    await manager.release_kv_cache_replicas()
    await asyncio.gather(
        *(each.update_weights.remote(global_steps=global_steps) for each in workers)
    )
    await manager.resume_kv_cache_replicas()
    await manager.resume_generation_replicas()
    return {
        "weightsync/transfer_s": staged - began,
        "weightsync/pause_s": time.monotonic() - staged,
    }


def _register() -> None:
    base.CheckpointEngineRegistry.register(NAME)(Backend)
    verls_own = inspect.unwrap(base.CheckpointEngineManager.update_weights)

    @functools.wraps(verls_own)
    async def update_weights(manager: Any, global_steps: int | None = None, **more: Any) -> Any:
        if manager.backend == NAME:
            return await _sync(manager, global_steps, **more)
        # For colocated engines, verl's trainers set the manager's backend to "naive".
        options = manager.config.engine_kwargs.get(NAME, {})
        if manager.backend == "naive" and {"engines", "checkpoints", "store"} & set(options):
            await _call_actors(manager.actor_wg, "publish", None, None, global_steps)
        return await verls_own(manager, global_steps, **more)

    base.CheckpointEngineManager.update_weights = auto_await(update_weights)


_register()
