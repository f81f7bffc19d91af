"""The runs whose checkpoints are in format_1/, as release 0.1 (commit f62a4a2) wrote them.

With that release installed, `python stored_runs.py` writes those of one rank, and
`torchrun --standalone --nproc-per-node=2 stored_runs.py` those of two.
"""

import os
from pathlib import Path

import torch.distributed as dist

import models
import weightsync
from runs import Run
from wrappings import fsdp2

FOLDER = Path(__file__).with_name("format_1")
KINDS = {"full": {}, "adapter": {"export": "adapter"}, "fp8": {"dtype": weightsync.Fp8()}}


def base(seed=0):
    return models.llama(seed, hidden_size=4, intermediate_size=4, num_hidden_layers=1)


def start(kind, seed=0):
    model = base(seed)
    if kind == "adapter":
        model = models.with_lora(model, target_modules=["q_proj", "down_proj"])
    return Run(fsdp2(model) if dist.is_initialized() else model, seed)


def folder_of(kind, ranks):
    return FOLDER / f"{kind}-on-{ranks}"


def write(ranks):
    for kind, options in KINDS.items():
        run = start(kind)
        run.train(2)
        run.save(weightsync.Checkpoints(folder_of(kind, ranks), latest=False, **options), 2)


if __name__ == "__main__":
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    write(int(os.environ.get("WORLD_SIZE", "1")))
