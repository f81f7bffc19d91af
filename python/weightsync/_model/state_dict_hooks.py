"""Handles users' state-dict hooks that save other values than the module holds.

Hooks that only rename, drop, move or cast tensors are ignored.
"""

import functools
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import torch

from weightsync._errors import Mismatch
from weightsync._model.module_kinds import library_of

if TYPE_CHECKING:
    from weightsync._model.walk import Entry, Walk

# weightsync reads these libraries' modules itself.
_KNOWN = {"torch", "transformers", "diffusers", "peft", "trl", "bitsandbytes", "torchao"}
_KNOWN |= {"accelerate", "deepspeed", "megatron", "transformer_engine"}
_KNOWN |= {"lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics"}
MARK = " (before its state-dict hook)"


def is_user_code(function: object) -> bool:
    """Whether the function is user code, rather than from a library that weightsync knows."""
    return library_of(function) not in _KNOWN


@functools.lru_cache(maxsize=1024)
def overrides_saving(cls: type[torch.nn.Module]) -> bool:
    return is_user_code(cls._save_to_state_dict) or is_user_code(cls.state_dict)


def rewrite(walk: "Walk", computes: bool) -> bool:
    """Does for state-dict hooks what `computed.rewrite` does for computed weights."""
    has_any = False
    for prefix, module in reversed(walk.irregular.items()):  # children first, as in state_dict
        hooks = [hook for hook in module._state_dict_hooks.values() if is_user_code(hook)]
        if not (hooks or overrides_saving(module.__class__)) or _has_only_library_code(module):
            continue
        own = {
            e[0][len(prefix) :]: i for i, e in enumerate(walk.entries) if e[0].startswith(prefix)
        }
        held = {name: _stand_in_for(walk.entries[i]) for name, i in own.items()}
        saved = _saved_by(module, hooks, held, prefix)
        for name, index in own.items():
            if name not in saved or _is_same(held[name], saved[name]):
                continue
            has_any = True
            whole, value, role, changes = walk.entries[index]
            if not computes:
                walk.entries[index] = whole + MARK, value, role, changes
            elif held[name].is_meta or changes:
                raise Mismatch(
                    f"a state-dict hook changes {whole}, and weightsync cannot run it on a weight "
                    "that is under FSDP1, quantised or adapted. Use fully_shard, or pass "
                    "model.state_dict in place of the model"
                )
            else:
                walk.entries[index] = whole, saved[name].detach(), role, ()
    return has_any


def _has_only_library_code(module: Any) -> bool:
    """Whether only library code runs in its forward pass, which uses the tensors unchanged."""
    return not any(
        is_user_code(type(each).forward)
        or any(
            map(is_user_code, (*each._forward_pre_hooks.values(), *each._forward_hooks.values()))
        )
        or ("forward" in vars(each) and is_user_code(each.forward))
        for each in module.modules()
    )


def _stand_in_for(entry: "Entry") -> torch.Tensor:
    value = entry[1]
    if isinstance(value, torch.Tensor):
        return value.detach()
    return torch.empty(tuple(value.shape), device="meta")


def _saved_by(module: Any, hooks: list[Any], held: dict[str, torch.Tensor], prefix: str) -> Any:
    saved: Any = OrderedDict(held)
    is_whole = not any(tensor.is_meta for tensor in held.values())
    try:
        with torch.no_grad():
            if is_user_code(type(module).state_dict) and is_whole:  # under FSDP1, this would gather
                return module.state_dict()
            if is_user_code(type(module)._save_to_state_dict):
                module._save_to_state_dict(saved, "", False)
            for hook in hooks:
                saved = hook(module, saved, "", {}) or saved
    except Exception as error:  # the user's function may raise anything
        raise Mismatch(
            f"the state-dict hook of {prefix[:-1] or 'the model'} has failed ({error}). Pass "
            "model.state_dict in place of the model"
        ) from error
    return saved


def _is_same(held: torch.Tensor, saved: Any) -> bool:
    if saved is held or not isinstance(saved, torch.Tensor):
        return True
    held, saved = (getattr(each, "_local_tensor", each) for each in (held, saved))
    if held.is_meta or held.shape != saved.shape:
        return False
    is_alias = (held.data_ptr(), held.stride()) == (saved.data_ptr(), saved.stride())
    return is_alias or torch.equal(held.to(saved), saved)
