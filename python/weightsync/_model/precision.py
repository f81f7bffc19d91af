"""The tensors that `from_pretrained` leaves in fp32 when it is asked for half precision."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from weightsync._model.module_kinds import is_diffusers
from weightsync._model.on_meta import built_on_meta


def kept_in_fp32(model: Any, names: Iterable[str]) -> dict[str, list[str]]:
    """Returns which of `names` stay in fp32 when the model is loaded as "BF16", and as "F16"."""
    if is_diffusers(model):
        return dict.fromkeys(("BF16", "F16"), kept_by_diffusers(model, names))
    built = built_on_meta(model, torch.bfloat16)
    tensors = [*built.named_parameters(), *built.named_buffers()] if built is not None else []
    made_so = {name for name, tensor in tensors if tensor.dtype is torch.float32}
    always = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    beside_fp16 = always + list(getattr(model, "_keep_in_fp32_modules", None) or ())
    names = list(names)

    def matching(globs: list[str]) -> list[str]:
        pattern = re.compile("|".join(glob.replace("*", ".*") for glob in globs) or "(?!)")
        return [name for name in names if name in made_so or pattern.search(name)]

    return {"BF16": matching(always), "F16": matching(beside_fp16)}


def kept_by_diffusers(model: Any, names: Iterable[str]) -> list[str]:
    """Returns which of `names` a diffusers model or class keeps in fp32, for both half dtypes."""
    modules = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    return [name for name in names if modules.intersection(name.split("."))]
