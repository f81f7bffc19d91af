"""An SGLang plugin with which tests look at its workers, and make them fail.

It also stands in for what SGLang lacks on a CPU without AMX, and for pinned memory.
It is idle unless PROBE names a folder. Each worker describes itself there. A file there whose name
is a phase and a process ID makes that worker raise in the phase, or die if the file says "die".
"""

import json
import os
import signal
from pathlib import Path


def register():
    if "PROBE" not in os.environ:
        return
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.init_memory_pools", _describe)
    experts = "sglang.srt.layers.moe.fused_moe_native.moe_forward_native"
    HookRegistry.register(experts, _with_own_experts, HookType.AROUND)
    # Data-parallel attention asks for the length of the sequences that pad a batch.
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1
    HookRegistry.register(
        "sglang.srt.lora.lora_manager.LoRAManager.__init__", _unpin, HookType.BEFORE
    )
    for phase in ("WorkerPlan.prepare", "StagedSlices.load_into"):
        hook = _failing(phase.partition(".")[2])
        HookRegistry.register(f"weightsync._plugin.worker_plan.{phase}", hook, HookType.BEFORE)


def _with_own_experts(original, layer, inputs, chosen, config):
    """Other workers' experts have the number -1, on which SGLang's plain CPU code fails."""
    if len(layer.w2_weight) == layer.num_experts:
        return original(layer, inputs, chosen, config)
    (weights, numbers, _), total = chosen, inputs * 0
    for number, (gate_and_up, down) in enumerate(
        zip(layer.w13_weight, layer.w2_weight, strict=True)
    ):
        gate, up = (inputs @ gate_and_up.T).chunk(2, -1)
        share = (weights * (numbers == number)).sum(-1, keepdim=True)
        total += share * ((gate * gate.sigmoid() * up) @ down.T)
    return total


def _unpin(*_, **__):
    """SGLang's LoRA code pins memory, which needs a GPU's driver."""
    import torch

    def unpinned(make):
        return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)

    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)


def _describe(_, scheduler):
    from sglang.srt.runtime_context import get_parallel

    parallel, model = get_parallel(), scheduler.tp_worker.model_runner.model
    described = {
        "place": [parallel.dp_rank or 0, parallel.pp_rank, parallel.tp_rank],
        "process": os.getpid(),
        "bytes": sum(each.nbytes for each in model.parameters()),
    }
    name = "-".join(map(str, described["place"]))
    Path(os.environ["PROBE"], f"{name}.json").write_text(json.dumps(described))


def _failing(phase):
    def fail(*_):
        order = Path(os.environ["PROBE"], f"{phase}-{os.getpid()}")
        if order.exists():
            if order.read_text() == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            order.unlink()
            raise RuntimeError(f"a fault in {phase}")

    return fail
