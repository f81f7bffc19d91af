"""A CPU platform for verl, and stand-ins for the inference server that it would start on a GPU.

verl imports this module through VERL_USE_EXTERNAL_MODULES.
"""

import os

import torch
import torch.distributed as dist
from verl.plugin.platform import platform_manager


class CpuDevice:
    """Answers what verl asks of torch.cuda."""

    def __getattr__(self, name):
        answers = {"mem_get_info": (1, 1), "get_device_name": "CPU", "is_available": False}
        return lambda *_, **__: answers.get(name, 0)


@platform_manager.PlatformRegistry.register("cpu")
class CpuPlatform(platform_manager.PlatformCUDA):
    device_name = "cpu"
    device_module = property(lambda _: CpuDevice())

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass


_init_process_group = dist.init_process_group
dist.init_process_group = lambda backend=None, **options: _init_process_group("gloo", **options)

from verl.workers.rollout import base  # noqa: E402


class StandInServerAdapter(base.BaseRollout):
    """Saves the tensors that it would pass on to vLLM or SGLang, and the calls that it gets."""

    def __init__(self, config, model_config, device_mesh, replica_rank=0):
        self.name, self.calls = f"{replica_rank}-{dist.get_rank() if device_mesh else 0}", []

    async def resume(self, tags):
        self.calls += tags

    async def release(self):
        pass

    async def update_weights(self, weights, global_steps=None, peft_config=None, **_):
        from verl.workers.rollout.utils import ensure_async_iterator

        assert peft_config is None
        tensors = {name: each.clone() async for name, each in ensure_async_iterator(weights)}
        torch.save((tensors, self.calls), f"{os.environ['RESULTS']}/{self.name}-{global_steps}.pt")


base._ROLLOUT_REGISTRY["stand_in", "async"] = f"{__name__}.StandInServerAdapter"


class StandInReplica:
    """Has real CheckpointEngineWorkers and no server. It records the manager's calls."""

    def __init__(self, workers):
        self.workers, self.calls = workers, []

    def __getattr__(self, name):
        async def record(**_):
            self.calls.append(name)

        return record
