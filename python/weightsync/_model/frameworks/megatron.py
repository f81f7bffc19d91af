"""Reads a Megatron-Core GPTModel's shards, which are plain tensors with local numbers."""

import functools
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from weightsync._errors import Error, Mismatch
from weightsync._model.frameworks import megatron_config
from weightsync._model.frameworks.converted import Converted, Target, config_from
from weightsync._model.frameworks.megatron_names import EMBEDDINGS, HEAD, NameMapping, Targets
from weightsync._model.hf_layout.conversions import Move, Stored
from weightsync._model.hf_layout.parts import Part, strides_of
from weightsync._model.module_kinds import derives, library_of
from weightsync._model.tensors import BUFFER, PARAMETER, Shard, Split
from weightsync._model.walk import Entry

_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
# SequentialMLP has a module for each local expert, and Transformer Engine's grouped layers have a
# weight for each.
_EXPERT = re.compile(
    r"(?P<before>.*\.experts\.)"
    r"(local_experts\.(?P<module>\d+)\.)?(?P<rest>\w+\.(weight|bias))(?P<weight>\d*)"
)


def _unwrapped(module: Any) -> Any:
    """Steps through Megatron's DistributedDataParallel and Float16Module."""
    while library_of(type(module)) == "megatron" and "module" in module._modules:
        module = module.module
    return module


def _is_gpt(module: object) -> bool:
    return isinstance(module, torch.nn.Module) and derives(
        type(_unwrapped(module)), "megatron.core.models.gpt.gpt_model", "GPTModel"
    )


def is_megatron(model: object) -> bool:
    if "megatron.core" not in sys.modules:
        return False
    return any(map(_is_gpt, model if isinstance(model, list | tuple) else [model]))


@functools.lru_cache(maxsize=2)
def _target_of(cls: Any, settings: str) -> Target:
    """Building a large model takes seconds, even on the meta device."""
    return Target(cls.from_dict(json.loads(settings)))


class _Held(NamedTuple):
    """A tensor of this rank. An expert's has the name of that local expert on each rank of `ep`."""

    names: list[str]
    tensor: torch.Tensor
    is_expert: bool = False


class Megatron(Converted):
    """A Megatron-Core GPTModel, or this rank's list of model chunks.

    `config` is the transformers config, or its folder. By default it is derived from the model.
    `mapping` adds to the Hugging Face names that weightsync knows. docs/megatron.md has the rules.
    """

    def __init__(
        self, model: Any, *, config: Any = None, mapping: Mapping[str, Targets] | None = None
    ) -> None:
        super().__init__(model)
        if stranger := next((each for each in self.parts if not _is_gpt(each)), None):
            name = type(_unwrapped(stranger)).__name__
            raise Error(f"weightsync reads Megatron-Core's GPTModel, and not a {name}")
        if not isinstance(mapping, Mapping | None):
            raise Error(f"mapping must be a dict of names, not {mapping!r}")
        first = _unwrapped(self.parts[0])
        self._mapping = NameMapping(mapping or {}, first.config.multi_latent_attention)
        if config is None:
            derived = megatron_config.config_for(first)
            self._target = _target_of(derived.__class__, derived.to_json_string(use_diff=False))
        else:
            self._target = Target(config_from(config))
        megatron_config.require_same(first, self._target.config, bool(mapping))

    def read(self) -> tuple[Target, Sequence[Entry], Mapping[str, Stored]]:
        entries: list[Entry] = []
        forms: dict[str, Stored] = {}
        for chunk in map(_unwrapped, self.parts):
            _require_gathered(chunk)
            for held in _held_by(chunk):
                targets = [self._mapping.targets_of(name) for name in held.names]
                if not targets[0]:
                    continue
                name = held.names[0]
                shard, forms[name] = self._placed(chunk, held, targets)
                role = PARAMETER if isinstance(held.tensor, torch.nn.Parameter) else BUFFER
                entries.append((name, shard, role, ()))
                if name == EMBEDDINGS and chunk.share_embeddings_and_output_weights:
                    for head in self._mapping.targets_of(HEAD):
                        forms[HEAD] = head
                        entries.append((HEAD, shard, role, ()))
        return self._target, entries, forms

    def _placed(self, chunk: Any, held: _Held, targets: list[list[str]]) -> tuple[Shard, Stored]:
        """Returns the shard of the tensor in Megatron's layout, and how that tensor is stored."""
        name, local, groups = held.names[0], held.tensor, chunk.pg_collection
        shapes = [self._target.shape_of(each, name) for each in targets[0]]
        shape = (sum(each[0] for each in shapes), *shapes[0][1:]) if shapes[0] else ()
        group, axis = (groups.expt_tp, "expt_tp") if held.is_expert else (groups.tp, "tp")
        if name in (EMBEDDINGS, HEAD):
            return _without_padding(name, local, shape, group), targets[0][0]
        splits = []
        if local.shape != shape:
            dim = _split_dimension(name, local, shape, group.size())
            packs = 2 if len(shapes) == 2 and dim == 0 else 1  # each rank has its gate, then its up
            splits = [Split(axis, group.rank(), dim + held.is_expert, packs, group.size())]
        if not held.is_expert and len(shapes) == 1:
            return Shard(local, shape, id(local), splits=tuple(splits)), targets[0][0]
        moves = []
        for expert, own in enumerate(targets):
            for target, row, rows, target_row in _rows_of(shapes, chunk.config.num_query_groups):
                offsets, extents = (row, *[0] * len(shape[1:])), (rows, *shape[1:])
                if held.is_expert:
                    offsets, extents = (expert, *offsets), (1, *extents)
                origin = target_row * math.prod(shape[1:])
                part = Part(name, offsets, extents, origin, strides_of(extents))
                moves.append(Move(own[target], self._target.shape_of(own[target], name), part))
        if held.is_expert:
            # The ranks' experts of one local number form a stack, so all ranks list the same names.
            shape = (len(targets), *shape)
            splits.insert(0, Split("ep", groups.ep.rank(), 0, 1, len(targets)))
        return Shard(local, shape, id(local), splits=tuple(splits)), moves


def _require_gathered(chunk: Any) -> None:
    hooks = (hook for module in chunk.modules() for hook in module._forward_pre_hooks.values())
    if any("DistributedDataParallel." in getattr(hook, "__qualname__", "") for hook in hooks):
        raise Error(
            "with overlap_param_gather, Megatron updates the parameters only in the next forward "
            "pass. Call disable_forward_pre_hook() on each chunk first, and "
            "enable_forward_pre_hook() afterwards, as Megatron does around a save"
        )


def _held_by(chunk: Any) -> Iterator[_Held]:
    """Yields the chunk's tensors, under the whole model's layer and expert numbers."""
    layers, experts = chunk.decoder.layers, chunk.config.num_moe_experts
    for prefix, module in chunk.named_modules():
        buffers = module._buffers.items()
        persistent = {n: b for n, b in buffers if n not in module._non_persistent_buffers_set}
        for leaf, tensor in (module._parameters | persistent).items():
            name = f"{prefix}.{leaf}".lstrip(".")
            # The last stage has copies of the embeddings, for a tied head or for its draft layers.
            is_copy = (name == EMBEDDINGS and not chunk.pre_process) or (
                name == HEAD and chunk.share_embeddings_and_output_weights
            )
            if tensor is None or is_copy:
                continue
            name = _LAYER.sub(lambda found: str(layers[int(found[0])].layer_number - 1), name)
            found = _EXPERT.fullmatch(name)
            if found and (number := found["module"] or found["weight"]):
                step = experts // chunk.pg_collection.ep.size()
                numbers = range(int(number), experts, step)
                yield _Held(
                    [f"{found['before']}{n}.{found['rest']}" for n in numbers], tensor, True
                )
            else:
                yield _Held([name], tensor)


def _split_dimension(name: str, local: torch.Tensor, shape: tuple[int, ...], ranks: int) -> int:
    """The shapes tell this. Some of Megatron's replicated layers claim to be tensor-parallel."""
    for dim in range(local.ndim):
        if (*local.shape[:dim], local.shape[dim] * ranks, *local.shape[dim + 1 :]) == shape:
            return dim
    raise Mismatch(
        f"{name} is {list(local.shape)} on each of {ranks} tensor-parallel ranks, which does not "
        f"add up to the {list(shape)} that the config gives"
    )


def _without_padding(name: str, local: torch.Tensor, shape: tuple[int, ...], group: Any) -> Shard:
    rows = len(local)
    if local.shape[1:] != shape[1:] or rows * group.size() < shape[0]:
        whole = [rows * group.size(), *local.shape[1:]]
        raise Mismatch(f"{name} is {whole}, where the config gives {list(shape)}")
    kept = local.detach()[: max(shape[0] - rows * group.rank(), 0)]
    return Shard(kept, shape, id(local), "tp", group.rank(), 0, local.numel())


def _rows_of(shapes: list[tuple[int, ...]], query_groups: int) -> Iterator[tuple[int, ...]]:
    """Yields each run of rows: its target's index, its first row, its length, and its row there.

    Q, K and V alternate by query group.
    """
    groups, row = query_groups if len(shapes) == 3 else 1, 0
    for group in range(groups):
        for target, shape in enumerate(shapes):
            rows = shape[0] // groups
            yield target, row, rows, group * rows
            row += rows
