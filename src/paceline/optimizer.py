"""The prepared optimizer."""

from paceline._internal.core.tensor_structure import move_to_device
from paceline._internal.optim.optimizer import AcceleratedOptimizer

__all__ = ["AcceleratedOptimizer", "move_to_device"]
