"""The prepared optimizer."""

from paceline._internal.optim.optimizer import AcceleratedOptimizer

__all__ = ["AcceleratedOptimizer"]
