"""Moves a model's weights from a running trainer into running inference engines."""

from weightsync._checkpoints.entries import PerRank
from weightsync._checkpoints.options import Checkpoints
from weightsync._checkpoints.resume import Saved, peek, resume
from weightsync._errors import CheckpointError, EngineError, Error, Fenced, Mismatch, NonFinite
from weightsync._explanation import Explanation
from weightsync._fp8 import Fp8
from weightsync._full_tensors import full_tensors
from weightsync._own_wrappers import Wrapper
from weightsync._publisher import Publisher
from weightsync._receiver import Receiver
from weightsync._slices import Slot
from weightsync._update import EngineReport, Report, Update
from weightsync._workers import Workers

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "EngineError",
    "EngineReport",
    "Error",
    "Explanation",
    "Fenced",
    "Fp8",
    "Mismatch",
    "NonFinite",
    "PerRank",
    "Publisher",
    "Receiver",
    "Report",
    "Saved",
    "Slot",
    "Update",
    "Workers",
    "Wrapper",
    "full_tensors",
    "peek",
    "resume",
]
