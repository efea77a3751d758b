"""The prepared scheduler."""

from paceline._internal.optim.scheduler import AcceleratedScheduler

__all__ = ["AcceleratedScheduler"]
