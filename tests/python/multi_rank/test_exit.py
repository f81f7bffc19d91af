"""A program that exits right after a collective call."""

import os
import subprocess
import sys

import pytest

# Gloo's threads run last, and the GIL changes hands only where the main thread gives it up. So the
# threads are likely to be waiting for the GIL when the interpreter shuts down.
PROGRAM = """if True:
    import atexit, gc, os, sys, time
    import torch, torch._dynamo, torch.distributed as dist, torch.distributed.fsdp

    def keep_the_gil():
        end = time.monotonic() + 0.5
        while time.monotonic() < end:
            pass

    atexit._clear()  # some of torch's handlers happen to give up the GIL
    atexit.register(keep_the_gil)
    import weightsync
    gc.freeze()
    for run in range(4):
        for rank in (0, 1):
            if os.fork() == 0:
                cores = sorted(os.sched_getaffinity(0))
                os.sched_setaffinity(0, {cores[rank % len(cores)]})
                place = f"file://{sys.argv[1]}/{run}"
                dist.init_process_group("gloo", place, rank=rank, world_size=2)
                group = dist.group.WORLD  # a wrapped model keeps it alive too
                for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
                    os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
                sys.setswitchinterval(5)
                dict(weightsync.full_tensors({"w": torch.ones(4)}))
                dist.destroy_process_group()
                sys.exit()
        assert [os.wait()[1], os.wait()[1]] == [0, 0]
"""


@pytest.mark.slow
def test_gloo_does_not_abort_ranks_that_exit_right_after_a_call(tmp_path):
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], env=settings, check=True, timeout=300)
