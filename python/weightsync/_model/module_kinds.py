"""Classifies modules as wrappers, adapters, quantised or plain, without importing any library."""

import enum
import functools
import importlib
import sys
from typing import cast

import torch

from weightsync._model.sharding import Framework, deepspeed


class ModuleKind(enum.Enum):
    PLAIN = enum.auto()
    QUANTISED = enum.auto()
    WRAPPER = enum.auto()
    LORA = enum.auto()
    TOKENS = enum.auto()
    MODULES_TO_SAVE = enum.auto()
    OTHER_ADAPTER = enum.auto()


_FSDP = "torch.distributed.fsdp"
_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"

# The Python module, the class, its kind, and the child that holds the wrapped module.
_KNOWN = (
    ("torch._dynamo.eval_frame", "OptimizedModule", ModuleKind.WRAPPER, "_orig_mod"),
    ("torch.nn.parallel", "DistributedDataParallel", ModuleKind.WRAPPER, "module"),
    ("torch.nn.parallel", "DataParallel", ModuleKind.WRAPPER, "module"),
    (_CHECKPOINTING, "ActivationWrapper", ModuleKind.WRAPPER, "_checkpoint_wrapped_module"),
    (_FSDP, "FullyShardedDataParallel", ModuleKind.WRAPPER, "_fsdp_wrapped_module"),
    ("lightning.fabric.wrappers", "_FabricModule", ModuleKind.WRAPPER, "_forward_module"),
    ("lightning_fabric.wrappers", "_FabricModule", ModuleKind.WRAPPER, "_forward_module"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", ModuleKind.WRAPPER, "module"),
    ("peft", "PeftModel", ModuleKind.WRAPPER, "base_model"),
    ("peft.utils", "TrainableTokensWrapper", ModuleKind.WRAPPER, "token_adapter"),
    ("peft.utils", "ModulesToSaveWrapper", ModuleKind.MODULES_TO_SAVE, ""),
    *(
        ("bitsandbytes.nn", name, ModuleKind.QUANTISED, "")
        for name in ("Linear4bit", "Linear8bitLt", "Embedding4bit", "Embedding8bit")
    ),
    ("bitsandbytes.nn.parametrize", "Bnb4bitParametrization", ModuleKind.OTHER_ADAPTER, ""),
)
# The Python module and the class of a framework's units, and its module in sharding/.
_FRAMEWORKS = (
    ("torch.distributed.fsdp", "FSDPModule", "fsdp2"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "fsdp1"),
)
# These match without their subclasses, which are other adapters (such as AdaLoRA) or layers for
# other quantisers.
_KNOWN_EXACTLY = {
    ("peft.tuners.lora.model", "LoraModel"): (ModuleKind.WRAPPER, "model"),
    ("peft.tuners.trainable_tokens.model", "TrainableTokensModel"): (ModuleKind.WRAPPER, "model"),
    ("peft.tuners.trainable_tokens.layer", "TrainableTokensLayer"): (ModuleKind.TOKENS, ""),
    ("peft.tuners.lora.bnb", "Linear4bit"): (ModuleKind.LORA, ""),
    ("peft.tuners.lora.bnb", "Linear8bitLt"): (ModuleKind.LORA, ""),
} | {
    ("peft.tuners.lora.layer", name): (ModuleKind.LORA, "")
    for name in ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper")
}


def derives(cls: type, module: str, name: str) -> bool:
    """Whether `cls` is a subclass of `module.name`. False if that module is not imported."""
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(cls, base)


def library_of(code: object) -> str:
    """The top-level package that a class, a function or a hook comes from."""
    while inner := getattr(code, "hook" if type(code).__name__ == "_WrappedHook" else "func", None):
        code = inner
    return str(getattr(code, "__module__", "")).partition(".")[0]


def is_fsdp2(cls: type) -> bool:
    return derives(cls, "torch.distributed.fsdp", "FSDPModule")


def is_pretrained(module: object) -> bool:
    return derives(type(module), "transformers.modeling_utils", "PreTrainedModel")


def is_diffusers(module: object) -> bool:
    return derives(type(module), "diffusers.models.modeling_utils", "ModelMixin")


def own_class(cls: type) -> type:
    """The class as it was before `fully_shard` replaced it."""
    return next(c for c in cls.__mro__ if issubclass(c, torch.nn.Module) and not is_fsdp2(c))


@functools.lru_cache(maxsize=1024)
def classify(cls: type) -> tuple[ModuleKind, str, Framework | None]:
    """Returns the class's kind, the name of the child that it wraps, and a unit's framework."""
    own = own_class(cls)
    for module, name, kind, child in _KNOWN:
        if derives(own, module, name):
            return kind, child, _framework_of(cls)
    of_peft = any(base.__module__.startswith("peft.") for base in own.__mro__)
    default = ModuleKind.OTHER_ADAPTER if of_peft else ModuleKind.PLAIN
    kind, child = _KNOWN_EXACTLY.get((own.__module__, own.__name__), (default, ""))
    return kind, child, _framework_of(cls)


def root_framework() -> Framework | None:
    """Returns the framework whose unit is the whole model, whatever its class, if one is in use."""
    return cast(Framework, deepspeed) if deepspeed.has_partitioned() else None


def _framework_of(cls: type) -> Framework | None:
    for module, name, ours in _FRAMEWORKS:
        if derives(cls, module, name):
            return cast(Framework, importlib.import_module(f"weightsync._model.sharding.{ours}"))
    return None
