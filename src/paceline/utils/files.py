"""Saving and loading single files, and the errors of checkpoints."""

from paceline._internal.checkpoint.errors import CheckpointError, DamagedCheckpointError
from paceline._internal.checkpoint.export import load, save

__all__ = ["CheckpointError", "DamagedCheckpointError", "load", "save"]
