"""Builds real DeepSpeed engines on a CPU, over Gloo."""

import importlib
import os

import models

PRECISIONS = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 3}},
    "bf16_fp32_grads": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
}
# With these, ZeRO-3 has several flat partitions, and keeps only the norms gathered.
SMALL = {"stage3_param_persistence_threshold": 50, "sub_group_size": 2000}
OFFLOADED = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}


def set_up_rank():
    os.environ["DS_ACCELERATOR"] = "cpu"
    # Its collectives through shared memory would be compiled first. Gloo's take their place.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    accelerator = importlib.import_module("deepspeed.accelerator").get_accelerator()
    accelerator.is_fp16_supported = lambda: True  # it asks for the CPU's instructions
    return "gloo"


def engine_for(model, stage, precision, optimizer=None, settings=None, **zero):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, **(SMALL if stage == 3 else {}), **zero},
        "zero_force_ds_cpu_optimizer": False,  # that one would be compiled first
    }
    config |= PRECISIONS[precision] | (settings or {})
    optimizer = optimizer or models.optimizer_for(model)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
