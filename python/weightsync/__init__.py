"""Moves a model's weights from a running trainer into running inference engines."""

from weightsync._checkpoints.options import Checkpoints
from weightsync._checkpoints.resume.resume import Saved, peek, resume
from weightsync._checkpoints.state.entries import PerRank
from weightsync._engine.receiver import Receiver
from weightsync._engine.slices import Slot
from weightsync._engine.workers import Workers
from weightsync._errors import (
    CheckpointError,
    EngineError,
    Error,
    Fenced,
    Mismatch,
    NonFinite,
    StoreError,
)
from weightsync._model.fp8 import Fp8
from weightsync._model.frameworks.megatron import Megatron
from weightsync._model.frameworks.torchtitan import TorchTitan
from weightsync._model.sharding.stated import Shard
from weightsync._model.user_wrappers import Wrapper
from weightsync._remote.store import Store
from weightsync._trainer.explanation import Explanation
from weightsync._trainer.full_tensors import full_tensors
from weightsync._trainer.publisher import Publisher
from weightsync._trainer.update import EngineReport, Report, Update

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "EngineError",
    "EngineReport",
    "Error",
    "Explanation",
    "Fenced",
    "Fp8",
    "Megatron",
    "Mismatch",
    "NonFinite",
    "PerRank",
    "Publisher",
    "Receiver",
    "Report",
    "Saved",
    "Shard",
    "Slot",
    "Store",
    "StoreError",
    "TorchTitan",
    "Update",
    "Workers",
    "Wrapper",
    "full_tensors",
    "peek",
    "resume",
]
