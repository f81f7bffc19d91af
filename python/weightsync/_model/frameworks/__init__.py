"""Trainers whose models have other names and layouts than transformers gives them."""

import torch

from weightsync._model.frameworks.converted import Converted
from weightsync._model.frameworks.megatron import Megatron, is_megatron
from weightsync._model.hf_layout.names import Naming
from weightsync._model.peft.adapters import Choice
from weightsync._model.walk import Walk


def has_modules(model: object) -> bool:
    return isinstance(model, torch.nn.Module | Converted) or is_megatron(model)


def walk_of(model: object, adapter: Choice, naming: Naming, merges: bool = True) -> Walk:
    """Walks a trainer's model of any kind."""
    if is_megatron(model):
        model = Megatron(model)
    if not isinstance(model, Converted):
        return Walk(model, adapter, naming, merges)
    walk = Walk({}, adapter, naming, merges)
    model.fill(walk)
    return walk
