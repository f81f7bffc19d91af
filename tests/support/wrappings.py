"""The ways in which people wrap a model for training."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.nn.parallel import DistributedDataParallel


def is_block(module):
    return type(module).__name__.endswith(("DecoderLayer", "GPT2Block", "T5Block")) or (
        type(module).__name__ == "Block"
    )


def device_of(model):
    return next(model.parameters()).device


def fsdp1(model, use_orig_params=True, nested=True, **options):
    # Without use_orig_params, FSDP1 needs trainable and frozen parameters in different units.
    mixed = not use_orig_params and not all(p.requires_grad for p in model.parameters())

    def is_unit(module):
        own = list(module.parameters(recurse=False))
        return is_block(module) or (mixed and bool(own) and all(p.requires_grad for p in own))

    policy = functools.partial(lambda_auto_wrap_policy, lambda_fn=is_unit) if nested else None
    return FSDP(
        model,
        auto_wrap_policy=policy,
        use_orig_params=use_orig_params,
        device_id=device_of(model),
        ignored_states=[p for p in model.parameters() if p.dim() == 0] or None,
        **options,
    )


def fsdp2(model, mesh=None, **options):
    mesh = mesh or init_device_mesh(device_of(model).type, (dist.get_world_size(),))
    for block in [module for module in model.modules() if is_block(module)]:
        fully_shard(block, mesh=mesh, **options)
    scalars = {p for p in model.parameters() if p.dim() == 0}
    return fully_shard(model, mesh=mesh, ignored_params=scalars, **options)


def checkpointed(model):
    apply_activation_checkpointing(model, check_fn=is_block)
    return model


def compiled(model):
    return torch.compile(model, backend="eager")


WRAPPINGS = {
    "plain": lambda model: model,
    "ddp": DistributedDataParallel,
    "fsdp1_one_unit": functools.partial(fsdp1, nested=False),
    "fsdp1": fsdp1,
    "fsdp1_flat": functools.partial(fsdp1, use_orig_params=False),
    "fsdp2": fsdp2,
    "compiled_ddp": lambda model: compiled(DistributedDataParallel(checkpointed(model))),
    "compiled_fsdp1": lambda model: compiled(fsdp1(checkpointed(model))),
    "compiled_fsdp2": lambda model: compiled(fsdp2(checkpointed(model))),
}


def gathered_into(unwrapped, wrapped):
    """Loads the wrapped model's weights, as torch itself gathers them, into an unwrapped copy."""
    wrapped = getattr(wrapped, "_orig_mod", wrapped)
    if isinstance(wrapped, FSDP):  # get_model_state_dict trips over a child called `module`
        state = wrapped.state_dict()
    else:
        state = get_model_state_dict(wrapped, options=StateDictOptions(full_state_dict=True))
    unwrapped.load_state_dict(state)
    return unwrapped
