"""An SGLang plugin with which tests look at its workers, and make them fail.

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
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.init_memory_pools", _describe)
    for phase in ("WorkerPlan.prepare", "StagedSlices.load_into"):
        hook = _failing(phase.partition(".")[2])
        HookRegistry.register(f"weightsync._plugin.worker_plan.{phase}", hook, HookType.BEFORE)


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
