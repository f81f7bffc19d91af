"""DeepSpeed's optimizers, which step a flat master copy of each rank's partition of the weights.

Each step overwrites the model with that copy, so a resume must restore the copy or else renew it.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from weightsync._errors import CheckpointError
from weightsync._model.module_kinds import derives, library_of
from weightsync._model.sharding import deepspeed
from weightsync._model.tensors import Shard

_SCALERS = ("loss_scaler", "loss_scale_config")
_OF_A_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
COUNTERS = ("global_steps", "global_samples", "skipped_steps")  # of an engine
_ADVICE = "Use the engine's own save_checkpoint and load_checkpoint"


class MasterPart(NamedTuple):
    """The elements of a model's parameter that a master tensor has, from its element `begin` on."""

    parameter: Any
    shard: Shard  # `local` is in the model's own precision
    begin: int


def _is_deepspeeds(value: Any) -> bool:
    return derives(type(value), "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")


def _is_engine(value: Any) -> bool:
    return derives(type(value), "deepspeed.runtime.engine", "DeepSpeedEngine")


def engines_around(modules: Iterable[Any]) -> list[Any]:
    """Returns the DeepSpeed engines among the modules, and those that have hooked into them."""
    found = []
    for module in modules if deepspeed.is_imported() else ():
        found.append(module)
        for hook in module._forward_hooks.values():
            if library_of(hook) == "deepspeed":
                found += (cell.cell_contents for cell in getattr(hook, "__closure__", None) or ())
    return list({id(each): each for each in found if _is_engine(each)}.values())


def _range_of(parameter: Any, start: int, count: int) -> Shard:
    local = parameter.detach().view(-1)[start : start + count]
    return Shard(local, parameter.shape, id(parameter), start=start)


def _packed(parameters: list[Any]) -> Iterator[MasterPart]:
    begin = 0
    for parameter in parameters:
        partition = deepspeed.partition_of(parameter)
        if partition is None:
            yield MasterPart(parameter, _range_of(parameter, 0, parameter.numel()), begin)
        else:
            yield MasterPart(parameter, deepspeed.shard_of(parameter, "a parameter"), begin)
        begin += (parameter if partition is None else partition).numel()


def _linked(parameters: list[Any]) -> Iterator[MasterPart]:
    for parameter in parameters:
        if (link := parameter._hp_mapping) is None:  # other ranks have all of it
            yield MasterPart(parameter, _range_of(parameter, 0, 0), 0)
        else:
            within = link.lp_fragment_address
            shard = _range_of(parameter, within.start, within.numel)
            yield MasterPart(parameter, shard, link.hp_fragment_address.start)


class MasterCopies:
    """One of DeepSpeed's optimizers. `inner` is the one that steps the master tensors."""

    def __init__(self, optimizer: Any) -> None:
        self.outer, self.inner = optimizer, optimizer.optimizer
        self.restored: set[object] = set()
        """The ids of the model's parameters whose master copies a checkpoint fills."""

    def _refuse(self, what: str) -> CheckpointError:
        return CheckpointError(f"weightsync cannot save or resume DeepSpeed's {what}. {_ADVICE}")

    def groups(self) -> list[list[tuple[torch.Tensor, list[MasterPart]]]]:
        """Returns the master tensors of each of the inner optimizer's parameter groups."""
        held, kind = vars(self.outer), type(self.outer).__name__
        if held.get("swap_optimizer"):
            raise self._refuse("optimizer state on NVMe")
        if held.get("offloaded_states"):
            raise CheckpointError("call DeepSpeed's reload_states before a save or a resume")
        groups = self.inner.param_groups
        if kind == "DeepSpeedZeroOptimizer_Stage3":
            found: list[Any] = [[] for _ in groups]
            for index, master in enumerate(held["fp32_partitioned_groups_flat"]):
                parts = list(_packed(held["fp16_groups"][index]))
                found[held["sub_group_to_group_id"][index]].append((master, parts))
            return found
        if kind == "FP16_UnfusedOptimizer":
            return [
                [(m, list(_packed([p]))) for m, p in zip(group["params"], own, strict=True)]
                for group, own in zip(groups, held["fp16_groups"], strict=True)
            ]
        known = {
            "DeepSpeedZeroOptimizer": ("bit16_groups", _linked),
            "BF16_Optimizer": ("bf16_groups", _linked),
            "FP16_Optimizer": ("fp16_groups", _packed),
        }
        if kind not in known:
            raise self._refuse(kind)
        name, parts_of = known[kind]
        pairs = zip(groups, held[name], strict=True)
        return [[(group["params"][0], list(parts_of(own)))] for group, own in pairs]

    def require_savable(self) -> None:
        held = vars(self.outer)
        if any(group.get("use_muon") for group in self.inner.param_groups):
            raise self._refuse("Muon")
        if held.get("offload_optimizer") and held.get("partial_offload", 1) != 1:
            raise self._refuse("partly offloaded optimizer")
        if type(self.inner).state_dict is not torch.optim.Optimizer.state_dict:
            raise self._refuse(f"{type(self.inner).__name__}, which has a state dict of its own")

    def _scalers(self) -> list[Any]:
        return [each for name in _SCALERS if (each := vars(self.outer).get(name)) is not None]

    def loss_scale(self) -> dict[str, Any]:
        state = {n: vars(s)[n] for s in self._scalers() for n in _OF_A_SCALER if n in vars(s)}
        if scaler := vars(self.outer).get("torch_autocast_gradscaler"):
            state["autocast"] = scaler.state_dict()
        return state

    def set_loss_scale(self, state: dict[str, Any]) -> None:
        for scaler in self._scalers():
            # A scale that is not dynamic is a setting, which the user may have changed.
            if vars(scaler).get("dynamic") or vars(scaler).get("dynamic_loss_scale"):
                vars(scaler).update({name: state[name] for name in _OF_A_SCALER if name in state})
        if (scaler := vars(self.outer).get("torch_autocast_gradscaler")) and state.get("autocast"):
            scaler.load_state_dict(state["autocast"])

    def renew(self) -> None:
        """Copies the model's weights where the master copies were not restored, and differ."""
        for master, parts in (pair for group in self.groups() for pair in group):
            for parameter, shard, begin in parts:
                if id(parameter) in self.restored:
                    continue
                weights = shard.local.to(master.device)
                own = master.detach().view(-1)[begin : begin + len(weights)]
                if not torch.equal(own.to(weights.dtype), weights):
                    own.copy_(weights)


class MasterCopyFinder:
    """Finds DeepSpeed's optimizers in models and in `state`, and wraps each of them once."""

    def __init__(self) -> None:
        self._found: dict[int, MasterCopies] = {}  # by the id of the inner optimizer
        self._unclaimed = self._has_megatrons = False

    def add_model(self, modules: list[Any]) -> None:
        if not (deepspeed.is_imported() or "megatron.core" in sys.modules):
            return
        marks = [
            vars(p) for module in modules for p in module._parameters.values() if p is not None
        ]
        self._has_megatrons |= any("main_param" in each for each in marks)
        owners = [vars(engine).get("optimizer") for engine in engines_around(modules)]
        owners += (each.get(n) for each in marks for n in ("_z3_optimizer", "_zero_optimizer"))
        found = [self.of(each) for each in {id(each): each for each in owners}.values()]
        self._unclaimed |= not any(found) and any("_hp_mapping" in each for each in marks)

    def of(self, value: Any) -> MasterCopies | None:
        """`value` may be DeepSpeed's optimizer, the one inside it, or Accelerate's around it."""
        if derives(type(value), "accelerate.utils.deepspeed", "DeepSpeedOptimizerWrapper"):
            value = value.optimizer
        if _is_deepspeeds(value):
            return self._found.setdefault(id(value.optimizer), MasterCopies(value))
        return self._found.get(id(value))

    def to_renew(self) -> list[MasterCopies]:
        """Raises if a resume could not reach every master copy."""
        if self._has_megatrons:
            raise CheckpointError(
                "Megatron's optimizer keeps a master copy of these weights, which would undo the "
                "resume. Call resume before you build the optimizer"
            )
        if self._unclaimed:
            raise CheckpointError(
                "DeepSpeed keeps a master copy of this module's weights, which would undo the "
                "resume. Pass the engine that deepspeed.initialize returned"
            )
        for each in self._found.values():
            each.groups()
        return list(self._found.values())


def refuse_megatrons_optimizer(path: str, value: Any) -> None:
    if derives(type(value), "megatron.core.optimizer.optimizer", "MegatronOptimizer"):
        raise CheckpointError(
            f"state[{path!r}] is an optimizer of Megatron's, whose master weights weightsync "
            "cannot save or restore. Use Megatron's own checkpoints to resume"
        )
